#include "octavo/mla.h"

#include "ops/specs.h"
#include "options.h"
#include "plan.h"
#include "value.h"

namespace octavo::python {
namespace {

using Owned = OwnedBinding<MlaPlan>;

// The arrays of `run` and `mla_attention`. It makes `result` if there is none.
struct RunViews {
  RunViews(Call& call, nb::handle queries, nb::handle cache, std::int64_t v_dim,
           OptionalArray& result)
      : q(call.input("q", queries)),
        kv_cache(call.cache("kv_cache", cache)),
        out(call.result("out", result, call.stated.values, [&] {
          check_queries(call.check, q, "heads");
          return empty_like(queries, {q.shape[0], q.shape[1], v_dim});
        })) {}

  View q;
  View kv_cache;
  MutableView out;
};

MlaOptions options_of(Call& call, float scale, const OptionalIntegers& indices,
                      const OptionalFloats& sinks, const OptionalArray& extra_kv_cache,
                      const OptionalIntegers& extra_block_table,
                      const OptionalIntegers& extra_indices) {
  MlaOptions options{.scale = scale};
  if (indices) options.indices = call.integers("indices", *indices, 2);
  if (sinks) options.sinks = call.floats("sinks", *sinks);
  if (!extra_kv_cache && !extra_block_table && !extra_indices) return options;
  if (!extra_kv_cache || !extra_block_table) {
    call.check.fail(extra_kv_cache ? "extra_block_table" : "extra_kv_cache",
                    " is missing, but extra keys need a cache and a block table");
  }
  ExtraKeys extra{.kv_cache = call.cache("extra_kv_cache", *extra_kv_cache),
                  .block_table = call.integers("extra_block_table", *extra_block_table, 2)};
  if (extra_indices) extra.indices = call.integers("extra_indices", *extra_indices, 2);
  options.extra = extra;
  return options;
}

void append(const Owned& self, const ArrayObject& kv, const ArrayObject& kv_cache) {
  Call call("append", dtypes_of(self.plan.spec()));
  const MlaBinding& binding = self.used_in(call);
  const View rows = call.input("kv", kv);
  const MutableView cache = call.output("kv_cache", kv_cache, call.stated.caches);
  call.run([&] { binding.append(rows, cache); });
}

ArrayObject run(const Owned& self, const ArrayObject& q, const ArrayObject& kv_cache, float scale,
                const OptionalIntegers& indices, const OptionalFloats& sinks,
                const OptionalArray& extra_kv_cache, const OptionalIntegers& extra_block_table,
                const OptionalIntegers& extra_indices, OptionalArray out,
                const OptionalArray& lse) {
  Call call("run", dtypes_of(self.plan.spec()));
  const MlaBinding& binding = self.used_in(call);
  const RunViews views(call, q, kv_cache, self.plan.spec().v_dim, out);
  MlaOptions options =
      options_of(call, scale, indices, sinks, extra_kv_cache, extra_block_table, extra_indices);
  if (lse) options.lse = call.output("lse", *lse);
  call.run([&] { binding.run(views.q, views.kv_cache, views.out, options); });
  return returned(out);
}

ArrayObject mla_attention(const ArrayObject& q, const ArrayObject& kv_cache,
                          const IntegersObject& query_lens, const IntegersObject& kv_lens,
                          const IntegersObject& block_table, float scale, std::int64_t v_dim,
                          const FlagsObject& causal, const OptionalIntegers& parents,
                          const OptionalIntegers& indices, std::optional<std::int64_t> window,
                          const OptionalFloats& sinks, std::optional<std::int64_t> compress_ratio,
                          const OptionalArray& extra_kv_cache,
                          const OptionalIntegers& extra_block_table,
                          const OptionalIntegers& extra_indices, const OptionalDType& dtype,
                          const std::optional<std::string>& kv_format, OptionalArray out,
                          bool return_lse) {
  Call call("mla_attention", dtypes_of("mla_attention", dtype, kv_format, /*latent=*/true));
  const Check& check = call.check;
  check.range("v_dim", v_dim, 1, kMaxMlaDim);
  const OwnedBatch owned(check, query_lens, kv_lens, block_table, std::nullopt, causal,
                         std::nullopt, parents);
  const Batch& batch = owned.read_in(call);
  const RunViews views(call, q, kv_cache, v_dim, out);
  check_stated(call, "q", views.q);
  check_cache(call, "kv_cache", views.kv_cache, /*latent=*/true);
  check.shape("out", views.out, {{"tokens"}, {"heads"}, {"v_dim", v_dim}});
  MlaOptions options =
      options_of(call, scale, indices, sinks, extra_kv_cache, extra_block_table, extra_indices);
  OptionalArray lse;
  if (return_lse) options.lse = new_lse(call, lse, q, views.q, "heads");
  call.run([&] {
    octavo::mla_attention(views.q, views.kv_cache, batch, views.out, options, call.stated.format,
                          window, compress_ratio);
  });
  return returned(out, lse);
}

void append_mla(const ArrayObject& kv, const ArrayObject& kv_cache, const IntegersObject& slots,
                std::int64_t v_dim, const OptionalDType& dtype,
                const std::optional<std::string>& kv_format) {
  Call call("append_mla", dtypes_of("append_mla", dtype, kv_format, /*latent=*/true));
  const View rows = call.input("kv", kv);
  const MutableView cache = call.output("kv_cache", kv_cache, call.stated.caches);
  const View slot_list = call.integers("slots", slots);
  check_stated(call, "kv", rows);
  check_cache(call, "kv_cache", cache, /*latent=*/true);
  call.run([&] { octavo::append_mla(rows, cache, slot_list, v_dim, call.stated.format); });
}

void bind_mla_spec(nb::module_& module) {
  nb::class_<MlaSpec> specs(module, "MlaSpec",
                            R"(What stays the same for every step of an MLA model.

``head_dim`` counts the latent's ``v_dim`` channels and the rope's; it is even, up to 2048. With
``topk`` the attention is sparse, and ``run`` takes ``indices`` up to that wide. ``kv_format`` is
None or one of ``mla_attention``'s. ``extra_topk`` bounds ``extra_indices`` likewise. The rest is
as in ``AttentionSpec`` and ``mla_attention``.)");
  def(
      specs, "__init__",
      [](MlaSpec* self, std::int64_t heads, std::int64_t block_size, const DTypeObject& dtype,
         std::int64_t head_dim, std::int64_t v_dim, const std::optional<std::string>& kv_format,
         std::optional<std::int64_t> topk, const std::optional<ShardObject>& shard,
         std::optional<std::int64_t> window, std::optional<std::int64_t> compress_ratio,
         std::optional<std::int64_t> extra_topk) {
        const Check check("MlaSpec");
        const MlaSpec spec{.heads = heads,
                           .head_dim = head_dim,
                           .v_dim = v_dim,
                           .block_size = block_size,
                           .dtype = dtype_of(check, dtype),
                           .kv_format = format_named(check, kv_format, /*latent=*/true),
                           .topk = topk,
                           .shard = shard_of(check, shard),
                           .window = window,
                           .compress_ratio = compress_ratio,
                           .extra_topk = extra_topk};
        layer_of(check, spec);
        new (self) MlaSpec(spec);
      },
      "heads"_a, "block_size"_a, "dtype"_a = "float32", nb::kw_only(),
      "head_dim"_a = MlaSpec{}.head_dim, "v_dim"_a = MlaSpec{}.v_dim, "kv_format"_a = nb::none(),
      "topk"_a = nb::none(), "shard"_a = nb::none(), "window"_a = nb::none(),
      "compress_ratio"_a = nb::none(), "extra_topk"_a = nb::none());
  specs.def_ro("heads", &MlaSpec::heads)
      .def_ro("block_size", &MlaSpec::block_size)
      .def_ro("head_dim", &MlaSpec::head_dim)
      .def_ro("v_dim", &MlaSpec::v_dim)
      .def_prop_ro("kv_format", [](const MlaSpec& spec) { return name_of(spec.kv_format); })
      .def_ro("topk", &MlaSpec::topk)
      .def_prop_ro("shard", [](const MlaSpec& spec) { return tuple_of(spec.shard); })
      .def_ro("window", &MlaSpec::window)
      .def_ro("compress_ratio", &MlaSpec::compress_ratio)
      .def_ro("extra_topk", &MlaSpec::extra_topk)
      .def_prop_ro("row_size", &MlaSpec::row_size, "The last size of the cache.");
  def_spec(specs, {"heads", "block_size", "dtype", "head_dim", "v_dim", "kv_format", "topk",
                   "shard", "window", "compress_ratio", "extra_topk"});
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
      "sinks"_a = nb::none(), "extra_kv_cache"_a = nb::none(), "extra_block_table"_a = nb::none(),
      "extra_indices"_a = nb::none(), "out"_a = nb::none(), "lse"_a = nb::none(),
      "Attend, and return ``out``. The arguments are those of ``mla_attention``.");
  binding.def("check", check_binding<MlaPlan>, kCheckDoc)
      .def("describe", describe_binding<MlaPlan>,
           "As ``Binding.describe``. If the spec has a ``topk``, keys are counted along a full "
           "list.");
  def_paged_plan<MlaPlan>(plans, "MlaSpec", "MlaBinding");

  def(module, "mla_attention", mla_attention, "q"_a, "kv_cache"_a, "query_lens"_a, "kv_lens"_a,
      "block_table"_a, nb::kw_only(), "scale"_a, "v_dim"_a = MlaSpec{}.v_dim, "causal"_a = true,
      "parents"_a = nb::none(), "indices"_a = nb::none(), "window"_a = nb::none(),
      "sinks"_a = nb::none(), "compress_ratio"_a = nb::none(), "extra_kv_cache"_a = nb::none(),
      "extra_block_table"_a = nb::none(), "extra_indices"_a = nb::none(), "dtype"_a = nb::none(),
      "kv_format"_a = nb::none(), "out"_a = nb::none(), "return_lse"_a = false,
      R"(Latent attention, dense or sparse, at any number of heads, in one call.

Args:
    q: ``[tokens, heads, head_dim]``, with the keys' weights absorbed.
    kv_cache: ``[blocks, block_size, head_dim]``. A row is the key of all heads, and its first
        ``v_dim`` channels are the value.
    scale: Multiplies ``q . k``. It comes from the head before absorption, so it has no default.
    indices: ``[tokens, topk]``: the positions in its own sequence that each token sees, in
        place of the causal rule. -1 may stand anywhere for none.
    window: In place of ``indices``: a token sees the last this many positions, up to its own.
    compress_ratio: The extra cache has one key for each group of this many positions. Without
        ``extra_indices``, a token sees those of all groups that end at or before its position.
    extra_kv_cache: A second cache in the same format, with any block size. Its keys join the
        softmax over ``window`` or ``indices``.
    extra_block_table: ``[seqs, max_blocks]`` page ids of the extra cache.
    extra_indices: ``[tokens, extra_topk]``: the extra keys that each token sees, or -1.
    kv_format: For a uint8 cache of FlashMLA's records: ``"fp8_ds_mla"`` (656 bytes),
        ``"fp8_ds_v4_mla"`` (584) or ``"fp8_ds_v41_mla"`` (528).
    out: ``[tokens, heads, v_dim]`` to fill, in the dtype of ``q`` or float32.

The other arguments and the result are as in ``attention``.)");

  def(module, "append_mla", append_mla, "kv"_a, "kv_cache"_a, "slots"_a, nb::kw_only(),
      "v_dim"_a = MlaSpec{}.v_dim, "dtype"_a = nb::none(), "kv_format"_a = nb::none(),
      R"(As ``append_kv``, for ``[tokens, head_dim]`` rows that all heads share.

They are MLA's, or the indexer's keys. ``v_dim`` counts only with a ``kv_format``.)");
}

}  // namespace octavo::python
