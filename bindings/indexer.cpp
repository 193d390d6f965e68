#include "octavo/indexer.h"

#include "ops/specs.h"
#include "options.h"
#include "plan.h"
#include "value.h"

namespace octavo::python {
namespace {

using Owned = OwnedBinding<IndexerPlan>;

// The arrays of `run` and `indexer_topk`. It makes `result` if there is none.
struct RunViews {
  RunViews(Call& call, nb::handle queries, const OptionalArray& head_weights, nb::handle cache,
           std::int64_t width, bool per_head, OptionalArray& result)
      : q(call.input("q", queries)),
        weights(head_weights ? call.input("weights", *head_weights) : View()),
        k_cache(call.input("k_cache", cache)),
        out(call.result("out", result, DType::kInt32, [&] {
          check_queries(call.check, q, "heads");
          return per_head ? empty_like(queries, {q.shape[0], q.shape[1], width}, DType::kInt32)
                          : empty_like(queries, {q.shape[0], width}, DType::kInt32);
        })) {
    // To the library, rank 0 means no weights.
    if (head_weights) call.check.shape("weights", weights, {{"tokens"}, {"heads"}});
  }

  View q;
  View weights;
  View k_cache;
  MutableView out;
};

void append(const Owned& self, const ArrayObject& k, const ArrayObject& k_cache) {
  Call call("append", {.values = self.plan.spec().dtype});
  const IndexerBinding& binding = self.used_in(call);
  const View rows = call.input("k", k);
  const MutableView cache = call.output("k_cache", k_cache, call.stated.values);
  call.run([&] { binding.append(rows, cache); });
}

ArrayObject run(const Owned& self, const ArrayObject& q, const OptionalArray& weights,
                const ArrayObject& k_cache, OptionalArray out) {
  Call call("run", {.values = self.plan.spec().dtype});
  const IndexerBinding& binding = self.used_in(call);
  const IndexerSpec& spec = self.plan.spec();
  const RunViews views(call, q, weights, k_cache, spec.width(),
                       spec.variant.index_block_size.has_value(), out);
  call.run([&] { binding.run(views.q, views.weights, views.k_cache, views.out); });
  return returned(out);
}

ArrayObject indexer_topk(const ArrayObject& q, const OptionalArray& weights,
                         const ArrayObject& k_cache, const IntegersObject& query_lens,
                         const IntegersObject& kv_lens, const IntegersObject& block_table,
                         std::int64_t topk, std::int64_t compress_ratio, bool tail,
                         std::optional<std::int64_t> index_block_size, std::int64_t local_blocks,
                         const FlagsObject& causal, const OptionalIntegers& parents,
                         const OptionalDType& dtype, OptionalArray out) {
  Call call("indexer_topk", dtypes_of("indexer_topk", dtype));
  const Check& check = call.check;
  check.range("topk", topk, 1, kMaxTopk);
  const OwnedBatch owned(check, query_lens, kv_lens, block_table, std::nullopt, causal,
                         std::nullopt, parents);
  const Batch& batch = owned.read_in(call);
  const IndexerSpec spec{.topk = topk,
                         .variant = {compress_ratio, tail, index_block_size, local_blocks}};
  const RunViews views(call, q, weights, k_cache, spec.width(), index_block_size.has_value(), out);
  check_stated(call, "q", views.q);
  const Dim width{tail ? "topk + 1" : "topk", spec.width()};
  if (index_block_size) {
    check.shape("out", views.out, {{"tokens"}, {"heads"}, width});
  } else {
    check.shape("out", views.out, {{"tokens"}, width});
  }
  call.run([&] {
    octavo::indexer_topk(views.q, views.weights, views.k_cache, batch, views.out, spec.variant);
  });
  return returned(out);
}

void bind_indexer_spec(nb::module_& module) {
  nb::class_<IndexerSpec> specs(
      module, "IndexerSpec",
      "What stays the same for every step of an indexer. See ``indexer_topk``.");
  def(
      specs, "__init__",
      [](IndexerSpec* self, std::int64_t heads, std::int64_t head_dim, std::int64_t block_size,
         const DTypeObject& dtype, std::int64_t topk, std::int64_t compress_ratio, bool tail,
         std::optional<std::int64_t> index_block_size, std::int64_t local_blocks) {
        const Check check("IndexerSpec");
        const IndexerSpec spec{.heads = heads,
                               .head_dim = head_dim,
                               .block_size = block_size,
                               .dtype = dtype_of(check, dtype),
                               .topk = topk,
                               .variant = {compress_ratio, tail, index_block_size, local_blocks}};
        layer_of(check, spec);
        new (self) IndexerSpec(spec);
      },
      "heads"_a, "head_dim"_a, "block_size"_a, "dtype"_a = "float32", nb::kw_only(), "topk"_a,
      "compress_ratio"_a = 1, "tail"_a = false, "index_block_size"_a = nb::none(),
      "local_blocks"_a = 0);
  specs.def_ro("heads", &IndexerSpec::heads)
      .def_ro("head_dim", &IndexerSpec::head_dim)
      .def_ro("block_size", &IndexerSpec::block_size)
      .def_ro("topk", &IndexerSpec::topk)
      .def_prop_ro("compress_ratio",
                   [](const IndexerSpec& spec) { return spec.variant.compress_ratio; })
      .def_prop_ro("tail", [](const IndexerSpec& spec) { return spec.variant.tail; })
      .def_prop_ro("index_block_size",
                   [](const IndexerSpec& spec) { return spec.variant.index_block_size; })
      .def_prop_ro("local_blocks",
                   [](const IndexerSpec& spec) { return spec.variant.local_blocks; });
  def_spec(specs, {"heads", "head_dim", "block_size", "dtype", "topk", "compress_ratio", "tail",
                   "index_block_size", "local_blocks"});
}

}  // namespace

void bind_indexer(nb::module_& module, nb::class_<AnyPlan>& plans) {
  bind_indexer_spec(module);
  nb::class_<Owned>(module, "IndexerBinding",
                    "One step of an indexer. It lives as a ``Binding`` does.")
      .def_prop_ro("spec", [](const Owned& self) { return self.plan.spec(); })
      .def("append", append, "k"_a, "k_cache"_a,
           "Store the step's ``[tokens, head_dim]`` keys at the end of each sequence. With a "
           "``compress_ratio``, only the rows of tokens that end a group are read.")
      .def("run", run, "q"_a, "weights"_a.none(), "k_cache"_a, nb::kw_only(), "out"_a = nb::none(),
           "Choose the keys, and return ``out``. The arguments are those of ``indexer_topk``.")
      .def("check", check_binding<IndexerPlan>, kCheckDoc);
  def_paged_plan<IndexerPlan>(plans, "IndexerSpec", "IndexerBinding");

  def(module, "indexer_topk", indexer_topk, "q"_a, "weights"_a.none(), "k_cache"_a, "query_lens"_a,
      "kv_lens"_a, "block_table"_a, nb::kw_only(), "topk"_a, "compress_ratio"_a = 1,
      "tail"_a = false, "index_block_size"_a = nb::none(), "local_blocks"_a = 0, "causal"_a = true,
      "parents"_a = nb::none(), "dtype"_a = nb::none(), "out"_a = nb::none(),
      R"(Choose each token's ``topk`` keys for sparse attention, in one call.

A key's score is the sum over heads of ``weights * relu(q . key)``. Of equal scores the lower
position wins, and NaN is the highest.

Args:
    q: ``[tokens, heads, head_dim]``.
    weights: ``[tokens, heads]``, in float32 or the dtype of ``q``; or None for 1.
    k_cache: ``[blocks, block_size, head_dim]``. ``append_mla`` writes it.
    compress_ratio: The cache has one key for each group of this many positions, and lists number
        the groups. A token sees a group's key if it sees the group's last position.
    tail: Whether a list has one more entry: the token's unfinished group, if there is one.
    index_block_size: Each head chooses its own blocks of this many positions, by the highest
        ``q . key`` in each. ``weights`` must be None.
    local_blocks: Of the ``topk`` blocks, this many are the last that the token sees.

The other arguments are as in ``attention``.

Returns:
    ``[tokens, topk]`` int32, one wider with a ``tail``, or ``[tokens, heads, topk]`` with an
    ``index_block_size``: the entries in ascending order, and then -1.)");
}

}  // namespace octavo::python
