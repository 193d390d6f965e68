#include "octavo/mla.h"

#include <nanobind/stl/string_view.h>

#include "core/validate.h"
#include "options.h"
#include "plan.h"

namespace octavo::python {
namespace {

using Owned = OwnedBinding<MlaPlan>;

constexpr std::initializer_list<KvFormat> kMlaFormats = {KvFormat::kFp8DsMla};

ArrayObject new_out(const Check& check, nb::handle like, const View& q, std::int64_t v_dim) {
  check_queries(check, q, "heads");
  return empty_like(like, {q.shape[0], q.shape[1], v_dim});
}

// The arrays of `run` and `mla_attention`.
struct Arguments {
  Arguments(const Check& check, Bits bits, nb::handle q_object, nb::handle cache,
            std::int64_t v_dim, const OptionalArray& out_object, float scale,
            const OptionalIntegers& indices)
      : q(arrays.hold(Array::input(check, "q", q_object, bits.values))),
        kv_cache(arrays.hold(Array::input(check, "kv_cache", cache, bits.caches))),
        result(out_object ? *out_object : new_out(check, q_object, q, v_dim)),
        out(arrays.hold(Array::output(check, "out", result, bits.values))),
        options{.scale = scale} {
    if (indices) options.indices = arrays.hold(Array::integers(check, "indices", *indices, 2));
  }

  Arrays arrays;
  View q;
  View kv_cache;
  ArrayObject result;
  MutableView out;
  MlaOptions options;
};

void append(const Owned& self, const ArrayObject& kv, const ArrayObject& kv_cache) {
  const Check check("append");
  const MlaBinding& binding = self.checked(check);
  const Bits bits = bits_of(self.plan.spec());
  const Array rows = Array::input(check, "kv", kv, bits.values);
  const Array cache = Array::output(check, "kv_cache", kv_cache, bits.caches);
  const Call call(kv, rows.view());
  binding.append(rows.view(), cache.view());
}

ArrayObject run(const Owned& self, const ArrayObject& q, const ArrayObject& kv_cache, float scale,
                const OptionalIntegers& indices, const OptionalArray& out,
                const OptionalArray& lse) {
  const Check check("run");
  const MlaBinding& binding = self.checked(check);
  const MlaSpec& spec = self.plan.spec();
  Arguments args(check, bits_of(spec), q, kv_cache, spec.v_dim, out, scale, indices);
  if (lse) args.options.lse = args.arrays.hold(Array::output(check, "lse", *lse));
  {
    const Call call(q, args.q);
    binding.run(args.q, args.kv_cache, args.out, args.options);
  }
  return args.result;
}

ArrayObject mla_attention(const ArrayObject& q, const ArrayObject& kv_cache,
                          const IntegersObject& query_lens, const IntegersObject& kv_lens,
                          const IntegersObject& block_table, float scale, std::int64_t v_dim,
                          const FlagsObject& causal, const OptionalIntegers& parents,
                          const OptionalIntegers& indices, const OptionalDType& dtype,
                          const std::optional<std::string>& kv_format, const OptionalArray& out,
                          bool return_lse) {
  const Check check("mla_attention");
  check.range("v_dim", v_dim, 1, kMaxMlaDim);
  const Bits bits = bits_of(check, dtype, kv_format, kMlaFormats);
  const OwnedBatch batch(check, query_lens, kv_lens, block_table, std::nullopt, causal,
                         std::nullopt, parents);
  const Batch& sequences = batch.batch(check);
  Arguments args(check, bits, q, kv_cache, v_dim, out, scale, indices);
  check_stated(check, "q", args.q, bits.values);
  check_cache(check, "kv_cache", args.kv_cache, bits, kMlaFormats);
  if (out) {
    check.on(args.q.device)
        .array("out", args.out, kFloatDTypes, {{"tokens"}, {"heads"}, {"v_dim", v_dim}});
  }
  OptionalArray lse;
  if (return_lse) {
    lse = new_lse(check, q, args.q, "heads");
    args.options.lse = args.arrays.hold(Array::output(check, "lse", *lse));
  }
  {
    const Call call(q, args.q);
    octavo::mla_attention(args.q, args.kv_cache, sequences, args.out, args.options);
  }
  return with_lse(args.result, lse);
}

void append_mla(const ArrayObject& kv, const ArrayObject& kv_cache, const IntegersObject& slots,
                std::int64_t v_dim, const OptionalDType& dtype,
                const std::optional<std::string>& kv_format) {
  const Check check("append_mla");
  const Bits bits = bits_of(check, dtype, kv_format, kMlaFormats);
  const Array rows = Array::input(check, "kv", kv, bits.values);
  const Array cache = Array::output(check, "kv_cache", kv_cache, bits.caches);
  const Array slot_list = Array::integers(check, "slots", slots);
  check_stated(check, "kv", rows.view(), bits.values);
  check_cache(check, "kv_cache", cache.view(), bits, kMlaFormats);
  const Call call(kv, rows.view());
  octavo::append_mla(rows.view(), cache.view(), slot_list.view(), v_dim);
}

void bind_mla_spec(nb::module_& module) {
  nb::class_<MlaSpec> specs(module, "MlaSpec",
                            R"(What stays the same for every step of an MLA model.

``head_dim`` counts the latent's ``v_dim`` channels and the rope's; it is even, up to 2048. With
``topk`` the attention is sparse, and ``run`` takes ``indices`` up to that wide. ``kv_format`` is
None or ``"fp8_ds_mla"``. The rest is as in ``AttentionSpec``.)");
  def(
      specs, "__init__",
      [](MlaSpec* self, std::int64_t heads, std::int64_t block_size, const DTypeObject& dtype,
         std::int64_t head_dim, std::int64_t v_dim, const std::optional<std::string>& kv_format,
         std::optional<std::int64_t> topk, const std::optional<ShardObject>& shard) {
        const Check check("MlaSpec");
        const MlaSpec spec{.heads = heads,
                           .head_dim = head_dim,
                           .v_dim = v_dim,
                           .block_size = block_size,
                           .dtype = dtype_of(check, dtype),
                           .kv_format = kv_format_of(check, kv_format, kMlaFormats),
                           .topk = topk,
                           .shard = shard_of(check, shard)};
        validate_spec(check, spec);
        new (self) MlaSpec(spec);
      },
      "heads"_a, "block_size"_a, "dtype"_a = "float32", nb::kw_only(),
      "head_dim"_a = MlaSpec{}.head_dim, "v_dim"_a = MlaSpec{}.v_dim, "kv_format"_a = nb::none(),
      "topk"_a = nb::none(), "shard"_a = nb::none());
  specs.def_ro("heads", &MlaSpec::heads)
      .def_ro("block_size", &MlaSpec::block_size)
      .def_prop_ro("dtype", [](const MlaSpec& spec) { return dtype_name(spec.dtype); })
      .def_ro("head_dim", &MlaSpec::head_dim)
      .def_ro("v_dim", &MlaSpec::v_dim)
      .def_prop_ro("kv_format", [](const MlaSpec& spec) { return name_of(spec.kv_format); })
      .def_ro("topk", &MlaSpec::topk)
      .def_prop_ro("shard", [](const MlaSpec& spec) { return tuple_of(spec.shard); })
      .def_prop_ro("row_size", &MlaSpec::row_size, "The last size of the cache.")
      .def("__repr__", [](nb::handle spec) {
        return repr_of(spec, {"heads", "block_size", "dtype", "head_dim", "v_dim", "kv_format",
                              "topk", "shard"});
      });
}

}  // namespace

void bind_mla(nb::module_& module, nb::class_<AnyPlan>& plans) {
  bind_mla_spec(module);
  nb::class_<Owned> binding(module, "MlaBinding",
                            "One step of MLA. It lives and behaves as a ``Binding``.");
  binding.def_prop_ro("spec", [](const Owned& self) { return self.plan.spec(); })
      .def("append", append, "kv"_a, "kv_cache"_a,
           "Store the step's ``[tokens, head_dim]`` rows at the end of each sequence.");
  def(binding, "run", run, "q"_a, "kv_cache"_a, nb::kw_only(), "scale"_a, "indices"_a = nb::none(),
      "out"_a = nb::none(), "lse"_a = nb::none(),
      "Attend, and return ``out``. The arguments are those of ``mla_attention``.");
  binding.def("check", check_binding<MlaPlan>, kCheckDoc)
      .def("describe", describe_binding<MlaPlan>,
           "As ``Binding.describe``. If the spec has a ``topk``, keys are counted along a full "
           "list.");
  def_paged_plan<MlaPlan>(plans, "MlaSpec", "MlaBinding");

  def(module, "mla_attention", mla_attention, "q"_a, "kv_cache"_a, "query_lens"_a, "kv_lens"_a,
      "block_table"_a, nb::kw_only(), "scale"_a, "v_dim"_a = MlaSpec{}.v_dim, "causal"_a = true,
      "parents"_a = nb::none(), "indices"_a = nb::none(), "dtype"_a = nb::none(),
      "kv_format"_a = nb::none(), "out"_a = nb::none(), "return_lse"_a = false,
      R"(Latent attention, dense or sparse, at any number of heads, in one call.

Args:
    q: ``[tokens, heads, head_dim]``, with the keys' weights absorbed.
    kv_cache: ``[blocks, block_size, head_dim]``. A row is the key of all heads, and its first
        ``v_dim`` channels are the value.
    scale: Multiplies ``q . k``. It comes from the head before absorption, so it has no default.
    indices: ``[tokens, topk]``: the positions in its own sequence that each token sees, in
        place of the causal rule. -1 may stand anywhere for none.
    kv_format: ``"fp8_ds_mla"`` for a uint8 cache of FlashMLA's records.
    out: ``[tokens, heads, v_dim]`` to fill, in the dtype of ``q`` or float32.

The other arguments and the result are as in ``attention``.)");

  def(module, "append_mla", append_mla, "kv"_a, "kv_cache"_a, "slots"_a, nb::kw_only(),
      "v_dim"_a = MlaSpec{}.v_dim, "dtype"_a = nb::none(), "kv_format"_a = nb::none(),
      R"(As ``append_kv``, for ``[tokens, head_dim]`` rows that all heads share.

They are MLA's, or the indexer's keys. ``v_dim`` counts only for ``kv_format="fp8_ds_mla"``.)");
}

}  // namespace octavo::python
