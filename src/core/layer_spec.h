// Every paged operation's spec, in the terms of attention. Core and the back ends know no other.
#pragma once

#include <cstdint>

#include "octavo/indexer.h"
#include "octavo/mla.h"
#include "octavo/spec.h"

namespace octavo {

using detail::is_packed;
using detail::kFp8DsMlaGroup;
using detail::kNvfp4Group;
using detail::stored_size;

struct LayerSpec : AttentionSpec {
  enum class Kind : std::int32_t { kAttention, kMla, kIndexer };

  constexpr LayerSpec(const AttentionSpec& spec) : AttentionSpec(spec) {}

  constexpr LayerSpec(const MlaSpec& spec)
      : AttentionSpec{.q_heads = spec.heads,
                      .kv_heads = 1,
                      .head_dim = spec.head_dim,
                      .v_head_dim = spec.v_dim,
                      .block_size = spec.block_size,
                      .dtype = spec.dtype,
                      .kv_format = spec.kv_format,
                      .shard = spec.shard},
        kind(Kind::kMla),
        topk(spec.topk.value_or(0)) {}

  constexpr LayerSpec(const IndexerSpec& spec)
      : AttentionSpec{.q_heads = spec.heads,
                      .kv_heads = 1,
                      .head_dim = spec.head_dim,
                      .v_head_dim = 0,
                      .block_size = spec.block_size,
                      .dtype = spec.dtype},
        kind(Kind::kIndexer),
        topk(spec.topk) {}

  /// Whether there is no cache of values: a value is the start of its key.
  [[nodiscard]] constexpr bool latent() const { return kind != Kind::kAttention; }
  /// Whether each token brings its own list of keys.
  [[nodiscard]] constexpr bool sparse() const { return kind == Kind::kMla && topk > 0; }

  /// The last sizes of the caches, which for a latent are not those of attention.
  [[nodiscard]] constexpr std::int64_t k_size() const {
    return stored_size(kv_format, head_dim, v_dim());
  }
  [[nodiscard]] constexpr std::int64_t v_size() const { return latent() ? 0 : v_row_size(); }

  Kind kind = Kind::kAttention;
  std::int64_t topk = 0;
};

}  // namespace octavo
