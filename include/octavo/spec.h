// What stays the same for every step of a model.
#pragma once

#include <cstdint>
#include <optional>

#include "octavo/kv_format.h"
#include "octavo/shard.h"
#include "octavo/tensor.h"
#include "octavo/variant.h"

namespace octavo {

struct AttentionSpec {
  /// Any multiple of kv_heads. Query head h reads KV head `h / (q_heads / kv_heads)`.
  std::int64_t q_heads = 0;
  std::int64_t kv_heads = 0;
  /// Channels of a query and a key: a multiple of kHeadDimStep up to kMaxHeadDim.
  std::int64_t head_dim = 0;
  /// Channels of a value, if not head_dim.
  std::optional<std::int64_t> v_head_dim = std::nullopt;
  /// Tokens per page of the cache, from 1.
  std::int64_t block_size = 0;
  /// The dtype of queries, keys and values: float32, bfloat16 or float16. All sums are in float32.
  DType dtype = DType::kFloat32;
  /// Any format but those that only MLA takes, such as kFp8DsMla.
  KvFormat kv_format = KvFormat::kPlain;
  Variant variant = {};
  Shard shard = {};
  /// Makes the attention sparse: each token brings a list of up to this many entries. It excludes a
  /// window, a chunk and ALiBi.
  std::optional<std::int64_t> topk = std::nullopt;
  /// With it, entry b of a list is the block of positions from `b * index_block_size` on, and of
  /// those a token sees what it would in dense attention. Without it, an entry is one position.
  std::optional<std::int64_t> index_block_size = std::nullopt;

  /// Query heads for each KV head.
  [[nodiscard]] constexpr std::int64_t group() const { return q_heads / kv_heads; }
  [[nodiscard]] constexpr std::int64_t v_dim() const { return v_head_dim.value_or(head_dim); }

  /// The dtype of the caches, and the last sizes of k_cache and of v_cache.
  [[nodiscard]] constexpr DType cache_dtype() const {
    return detail::format_of(kv_format).dtype.value_or(dtype);
  }
  [[nodiscard]] constexpr std::int64_t row_size() const {
    return detail::format_of(kv_format).row_size(head_dim, 0);
  }
  [[nodiscard]] constexpr std::int64_t v_row_size() const {
    return detail::format_of(kv_format).v_row_size(v_dim());
  }
};

}  // namespace octavo
