// Chooses the keys for sparse attention. What is not said here is as in plan.h.
//
// Of the keys that a token sees, it keeps the topk with the highest
// `sum over heads of weights[token][head] * max(q[token][head] . key, 0)`.
// Of equal scores the lower position wins, and NaN is the highest score.
#pragma once

#include <cstdint>

#include "octavo/plan.h"

namespace octavo {

struct IndexerSpec {
  std::int64_t heads = 0;
  /// An even number up to kMaxMlaDim. All heads share one key.
  std::int64_t head_dim = 0;
  std::int64_t block_size = 0;
  DType dtype = DType::kFloat32;
  std::int64_t topk = 0;
};

class IndexerBinding {
 public:
  /// @param k        [tokens, head_dim]
  /// @param k_cache  [blocks, block_size, head_dim]
  void append(const View& k, const MutableView& k_cache) const;

  /// @param q        [tokens, heads, head_dim]
  /// @param weights  [tokens, heads], in float32 or the spec's dtype.
  /// @param out      [tokens, topk] int32: the positions in ascending order, and then -1. A row of
  ///                 padding is all -1.
  void run(const View& q, const View& weights, const View& k_cache, const MutableView& out) const;

 private:
  friend BasicPlan<IndexerSpec, IndexerBinding>;
  explicit IndexerBinding(const detail::Bound<IndexerSpec>& bound) : bound_(bound) {}

  detail::Bound<IndexerSpec> bound_;
};

using IndexerPlan = BasicPlan<IndexerSpec, IndexerBinding>;

/// Plans, binds and runs one step. The last size of `out` is topk.
void indexer_topk(const View& q, const View& weights, const View& k_cache, const Batch& batch,
                  const MutableView& out);

}  // namespace octavo
