// Chooses the keys for sparse attention. What is not said here is as in plan.h.
//
// Of the keys that a token sees, it keeps the topk with the highest
// `sum over heads of weights[token][head] * max(q[token][head] . key, 0)`.
// Of equal scores the lower position wins, and NaN is the highest score.
#pragma once

#include <cstdint>
#include <optional>

#include "octavo/plan.h"

namespace octavo {

/// How an indexer departs from choosing single positions for all heads together.
struct IndexerVariant {
  /// The cache has one key for each group of this many positions, and lists number the groups. A
  /// group's key counts as that of its last position, and a page holds block_size such keys.
  std::int64_t compress_ratio = 1;
  /// Whether a list has one more entry: the unfinished group, if the token sees a part of one.
  bool tail = false;
  /// Each head chooses its own blocks of this many positions, and lists number the blocks. A
  /// block's score is the highest `q[token][head] . key` that the token sees there.
  std::optional<std::int64_t> index_block_size = std::nullopt;
  /// Of the topk blocks, this many are the last that the token sees, whatever their scores.
  std::int64_t local_blocks = 0;
};

struct IndexerSpec {
  std::int64_t heads = 0;
  /// An even number up to kMaxMlaDim. All heads share one key.
  std::int64_t head_dim = 0;
  std::int64_t block_size = 0;
  DType dtype = DType::kFloat32;
  std::int64_t topk = 0;
  IndexerVariant variant = {};

  /// The entries of a list.
  [[nodiscard]] constexpr std::int64_t width() const { return topk + (variant.tail ? 1 : 0); }
};

class IndexerBinding {
 public:
  /// @param k        [tokens, head_dim]. With a compress_ratio, only the rows of tokens that end a
  ///                 group are read and stored.
  /// @param k_cache  [blocks, block_size, head_dim]
  void append(const View& k, const MutableView& k_cache) const;

  /// @param q        [tokens, heads, head_dim]
  /// @param weights  [tokens, heads], in float32 or the spec's dtype; or `View()` for weights of 1,
  ///                 as an index_block_size requires.
  /// @param out      [tokens, width] int32, or with an index_block_size [tokens, heads, width]: the
  ///                 entries in ascending order, and then -1. A row of padding is all -1.
  void run(const View& q, const View& weights, const View& k_cache, const MutableView& out) const;

  void check() const;

 private:
  friend BasicPlan<IndexerSpec, IndexerBinding>;
  explicit IndexerBinding(const detail::Bound<IndexerSpec>& bound) : bound_(bound) {}

  detail::Bound<IndexerSpec> bound_;
};

using IndexerPlan = BasicPlan<IndexerSpec, IndexerBinding>;

/// Plans, binds and runs one step. The last size of `out` is topk, plus 1 with a tail.
void indexer_topk(const View& q, const View& weights, const View& k_cache, const Batch& batch,
                  const MutableView& out, const IndexerVariant& variant = {});

}  // namespace octavo
