#include "octavo/indexer.h"

#include "base/access.h"
#include "ops/rules.h"
#include "schedule/indexer.h"

namespace octavo {
namespace {

void run_step(const StepCall& call, const View& q, const View& weights, const View& k_cache,
              const MutableView& out) {
  const Check& check = call.check;
  const auto& spec = call.step.layer<IndexerSpec>();
  const Dim heads{"heads", spec.heads};
  check.rows("q", q, {spec.dtype}, {call.tokens(), heads, {"head_dim", spec.head_dim}});
  const Dim tokens{"tokens", q.shape[0]};
  const auto& block = spec.variant.index_block_size;
  if (weights.rank != 0 && block)
    check.fail(
        "weights is given, but with an index_block_size each head chooses alone, by q . key");
  if (weights.rank != 0)
    check.rows("weights", weights, {DType::kFloat32, spec.dtype}, {tokens, heads});
  validate_latent_cache(check, storage_of(spec), call.num_blocks(), {"k_cache", k_cache});
  const Dim width{spec.variant.tail ? "topk + 1" : "topk", spec.width()};
  if (block) {
    check.rows("out", out, {DType::kInt32}, {tokens, heads, width});
  } else {
    check.rows("out", out, {DType::kInt32}, {tokens, width});
  }
  call.check_overlaps({{"out", out}}, {{"q", q}, {"weights", weights}, {"k_cache", k_cache}});
  call.run(SelectKeys{call.step, q, weights, with_head_axis(k_cache), out});
}

}  // namespace

IndexerSpec layer_of(const Check& check, const IndexerSpec& spec) {
  layer_of(check, storage_of(spec));
  check.range("topk", spec.topk, 1, kMaxTopk);
  const auto& [ratio, tail, block, local_blocks] = spec.variant;
  check.range("index_block_size", block.value_or(1), 1, kMaxKeyGroup);
  check.range("compress_ratio", ratio, 1, block ? 1 : kMaxKeyGroup,
              block ? "as there is an index_block_size" : "");
  check.range("local_blocks", local_blocks, 0, block ? spec.topk : 0,
              block ? "the topk" : "as there is no index_block_size");
  if (tail && ratio == 1) check.fail("tail is set, but needs a compress_ratio above 1");
  if (tail) check.range("topk", spec.topk, 1, kMaxTopk - 1, "as the tail is one more entry");
  return spec;
}

void IndexerBinding::append(const View& k, const MutableView& k_cache) const {
  append_latent(StepCall("append", bound_), storage_of(bound_.spec), {"k", k}, "k_cache", k_cache);
}

void IndexerBinding::run(const View& q, const View& weights, const View& k_cache,
                         const MutableView& out) const {
  run_step(StepCall("run", bound_), q, weights, k_cache, out);
}

void IndexerBinding::check() const { StepCall("check", bound_).check_faults(); }

void indexer_topk(const View& q, const View& weights, const View& k_cache, const Batch& batch,
                  const MutableView& out, const IndexerVariant& variant) {
  const Check check("indexer_topk", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"heads"}, {"head_dim"}});
  check.array("k_cache", k_cache, {q.dtype}, {{"blocks"}, {"block_size"}, {"head_dim"}});
  if (variant.index_block_size) {
    check.array("out", out, {DType::kInt32}, {{"tokens"}, {"heads"}, {"topk"}});
  } else {
    check.array("out", out, {DType::kInt32}, {{"tokens"}, {"topk"}});
  }
  const std::int64_t topk = out.shape[out.rank - 1] - (variant.tail ? 1 : 0);
  const IndexerSpec spec{q.shape[1], q.shape[2], k_cache.shape[1], q.dtype, topk, variant};
  call_once(check, layer_of(check, spec), batch, {"q", q}, k_cache.shape[0],
            [&](const StepCall& call) { run_step(call, q, weights, k_cache, out); });
}

}  // namespace octavo
