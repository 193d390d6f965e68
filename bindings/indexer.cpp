#include "octavo/indexer.h"

#include <nanobind/stl/string_view.h>

#include "core/validate.h"
#include "options.h"
#include "plan.h"

namespace octavo::python {
namespace {

using Owned = OwnedBinding<IndexerPlan>;

ArrayObject new_out(const Check& check, nb::handle like, const View& q, std::int64_t topk) {
  check_queries(check, q, "heads");
  return empty_like(like, {q.shape[0], topk}, DType::kInt32);
}

// The arrays of `run` and `indexer_topk`.
struct Arguments {
  Arguments(const Check& check, std::optional<DType> dtype, nb::handle q_object,
            nb::handle weights_object, nb::handle cache, std::int64_t topk,
            const OptionalArray& out_object)
      : q(arrays.hold(Array::input(check, "q", q_object, dtype))),
        weights(arrays.hold(Array::input(check, "weights", weights_object, dtype))),
        k_cache(arrays.hold(Array::input(check, "k_cache", cache, dtype))),
        result(out_object ? *out_object : new_out(check, q_object, q, topk)),
        out(arrays.hold(Array::output(check, "out", result))) {}

  Arrays arrays;
  View q;
  View weights;
  View k_cache;
  ArrayObject result;
  MutableView out;
};

void append(const Owned& self, const ArrayObject& k, const ArrayObject& k_cache) {
  const Check check("append");
  const IndexerBinding& binding = self.checked(check);
  const Array rows = Array::input(check, "k", k, self.plan.spec().dtype);
  const Array cache = Array::output(check, "k_cache", k_cache, self.plan.spec().dtype);
  const nb::gil_scoped_release release;
  binding.append(rows.view(), cache.view());
}

ArrayObject run(const Owned& self, const ArrayObject& q, const ArrayObject& weights,
                const ArrayObject& k_cache, const OptionalArray& out) {
  const Check check("run");
  const IndexerBinding& binding = self.checked(check);
  const IndexerSpec& spec = self.plan.spec();
  const Arguments args(check, spec.dtype, q, weights, k_cache, spec.topk, out);
  {
    const nb::gil_scoped_release release;
    binding.run(args.q, args.weights, args.k_cache, args.out);
  }
  return args.result;
}

ArrayObject indexer_topk(const ArrayObject& q, const ArrayObject& weights,
                         const ArrayObject& k_cache, const IntegersObject& query_lens,
                         const IntegersObject& kv_lens, const IntegersObject& block_table,
                         std::int64_t topk, const FlagsObject& causal,
                         const OptionalIntegers& parents, const OptionalDType& dtype_object,
                         const OptionalArray& out) {
  const Check check("indexer_topk");
  check.range("topk", topk, 1, kMaxTopk);
  const auto dtype = bits_of(check, dtype_object).values;
  const OwnedBatch batch(check, query_lens, kv_lens, block_table, std::nullopt, causal,
                         std::nullopt, parents);
  const Batch& sequences = batch.batch(check);
  const Arguments args(check, dtype, q, weights, k_cache, topk, out);
  check_stated(check, "q", args.q, dtype);
  check.on(args.q.device).array("out", args.out, {DType::kInt32}, {{"tokens"}, {"topk", topk}});
  {
    const nb::gil_scoped_release release;
    octavo::indexer_topk(args.q, args.weights, args.k_cache, sequences, args.out);
  }
  return args.result;
}

void bind_indexer_spec(nb::module_& module) {
  nb::class_<IndexerSpec> specs(
      module, "IndexerSpec",
      "What stays the same for every step of an indexer. See ``indexer_topk``.");
  def(
      specs, "__init__",
      [](IndexerSpec* self, std::int64_t heads, std::int64_t head_dim, std::int64_t block_size,
         const DTypeObject& dtype, std::int64_t topk) {
        const Check check("IndexerSpec");
        const IndexerSpec spec{.heads = heads,
                               .head_dim = head_dim,
                               .block_size = block_size,
                               .dtype = dtype_of(check, dtype),
                               .topk = topk};
        validate_spec(check, spec);
        new (self) IndexerSpec(spec);
      },
      "heads"_a, "head_dim"_a, "block_size"_a, "dtype"_a = "float32", nb::kw_only(), "topk"_a);
  specs.def_ro("heads", &IndexerSpec::heads)
      .def_ro("head_dim", &IndexerSpec::head_dim)
      .def_ro("block_size", &IndexerSpec::block_size)
      .def_prop_ro("dtype", [](const IndexerSpec& spec) { return dtype_name(spec.dtype); })
      .def_ro("topk", &IndexerSpec::topk)
      .def("__repr__", [](nb::handle spec) {
        return repr_of(spec, {"heads", "head_dim", "block_size", "dtype", "topk"});
      });
}

}  // namespace

void bind_indexer(nb::module_& module, nb::class_<AnyPlan>& plans) {
  bind_indexer_spec(module);
  nb::class_<Owned>(module, "IndexerBinding",
                    "One step of an indexer. It lives as a ``Binding`` does.")
      .def_prop_ro("spec", [](const Owned& self) { return self.plan.spec(); })
      .def("append", append, "k"_a, "k_cache"_a,
           "Store the step's ``[tokens, head_dim]`` keys at the end of each sequence.")
      .def("run", run, "q"_a, "weights"_a, "k_cache"_a, nb::kw_only(), "out"_a = nb::none(),
           "Choose the keys, and return ``out``. The arguments are those of ``indexer_topk``.");
  def_paged_plan<IndexerPlan>(plans, "IndexerSpec", "IndexerBinding");

  def(module, "indexer_topk", indexer_topk, "q"_a, "weights"_a, "k_cache"_a, "query_lens"_a,
      "kv_lens"_a, "block_table"_a, nb::kw_only(), "topk"_a, "causal"_a = true,
      "parents"_a = nb::none(), "dtype"_a = nb::none(), "out"_a = nb::none(),
      R"(Choose each token's ``topk`` keys for sparse attention, in one call.

A key's score is the sum over heads of ``weights * relu(q . key)``. Of equal scores the lower
position wins, and NaN is the highest.

Args:
    q: ``[tokens, heads, head_dim]``.
    weights: ``[tokens, heads]``, in float32 or the dtype of ``q``.
    k_cache: ``[blocks, block_size, head_dim]``. ``append_mla`` writes it.

The other arguments are as in ``attention``.

Returns:
    ``[tokens, topk]`` int32: positions in ascending order, and then -1.)");
}

}  // namespace octavo::python
