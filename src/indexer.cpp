#include "octavo/indexer.h"

#include "bound_step.h"
#include "core/access.h"
#include "core/validate.h"
#include "cpu/indexer.h"

namespace octavo {
namespace {

void run_step(const BoundStep& bound, const View& q, const View& weights, const View& k_cache,
              const MutableView& out) {
  const Check& check = bound.check;
  const LayerSpec& spec = bound.spec;
  const Dim heads{"heads", spec.q_heads};
  check.rows("q", q, {spec.dtype}, {bound.tokens(), heads, {"head_dim", spec.head_dim}});
  const Dim tokens{"tokens", q.shape[0]};
  check.rows("weights", weights, {DType::kFloat32, spec.dtype}, {tokens, heads});
  validate_latent_cache(check, spec, bound.limits.num_blocks, {"k_cache", k_cache});
  check.rows("out", out, {DType::kInt32}, {tokens, {"topk", spec.topk}});
  const std::initializer_list<NamedView> inputs = {
      {"q", q}, {"weights", weights}, {"k_cache", k_cache}};
  bound.check_scratch(inputs);
  bound.check_output("out", out, inputs);
  bound.check_table();
  cpu::select_keys({.spec = spec,
                    .q = q,
                    .weights = weights,
                    .k_cache = with_head_axis(k_cache),
                    .table = bound.table,
                    .out = out,
                    .step = bound.step()});
}

}  // namespace

void IndexerBinding::append(const View& k, const MutableView& k_cache) const {
  BoundStep(Check("append"), bound_).append_latent({"k", k}, "k_cache", k_cache);
}

void IndexerBinding::run(const View& q, const View& weights, const View& k_cache,
                         const MutableView& out) const {
  run_step(BoundStep(Check("run"), bound_), q, weights, k_cache, out);
}

void indexer_topk(const View& q, const View& weights, const View& k_cache, const Batch& batch,
                  const MutableView& out) {
  const Check check("indexer_topk", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"heads"}, {"head_dim"}});
  check.array("k_cache", k_cache, {q.dtype}, {{"blocks"}, {"block_size"}, {"head_dim"}});
  check.array("out", out, {DType::kInt32}, {{"tokens"}, {"topk"}});
  const IndexerSpec spec{.heads = q.shape[1],
                         .head_dim = q.shape[2],
                         .block_size = k_cache.shape[1],
                         .dtype = q.dtype,
                         .topk = out.shape[1]};
  validate_spec(check, spec);
  run_step(BoundStep(check, spec, batch, q, k_cache.shape[0]), q, weights, k_cache, out);
}

}  // namespace octavo
