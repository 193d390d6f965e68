// What a back end is told of a plan. The operations lower their public specs to these terms.
#pragma once

#include <cstdint>
#include <variant>

#include "base/portable.h"
#include "formats/format.h"
#include "octavo/indexer.h"
#include "octavo/mla.h"
#include "octavo/recurrent.h"
#include "octavo/spec.h"

namespace octavo {

/// A cache of compressed keys has one for each `ratio` positions, which counts as the key of the
/// last of them. So it holds what the last of `ratio` ranks would, and a shard's rules serve it.
OCTAVO_PORTABLE constexpr Shard last_of_each(std::int64_t ratio) {
  return {.rank = ratio - 1, .world = ratio, .interleave = 1};
}

/// What makes up each token's list of keys, in a sparse layer. 0 stands for none.
struct Listing {
  std::int64_t topk = 0;
  std::int64_t block = 0;   ///< The positions of an entry, if entries are blocks.
  std::int64_t window = 0;  ///< In place of a topk, before extra keys.
  std::int64_t extra_topk = 0;
  std::int64_t compress_ratio = 0;

  [[nodiscard]] OCTAVO_PORTABLE constexpr bool has_extra() const {
    return extra_topk > 0 || compress_ratio > 0;
  }

  /// The length of the longest list in a sequence of `kv_len`.
  [[nodiscard]] OCTAVO_PORTABLE constexpr std::int64_t most_keys(std::int64_t kv_len) const {
    const bool takes_all = extra_topk == 0 && compress_ratio > 0;
    return (topk * (block > 0 ? block : 1)) + window +
           (takes_all ? kv_len / compress_ratio : extra_topk);
  }
};

/// Attention or MLA. MLA is attention with one KV head, whose value is the start of its key.
struct AttentionLayer : AttentionSpec {
  constexpr AttentionLayer(const AttentionSpec& spec)
      : AttentionSpec(spec),
        listing{.topk = spec.topk.value_or(0), .block = spec.index_block_size.value_or(0)} {}
  constexpr AttentionLayer(const MlaSpec& spec)
      : AttentionSpec{.q_heads = spec.heads,
                      .kv_heads = 1,
                      .head_dim = spec.head_dim,
                      .v_head_dim = spec.v_dim,
                      .block_size = spec.block_size,
                      .dtype = spec.dtype,
                      .kv_format = spec.kv_format,
                      .shard = spec.shard,
                      .topk = spec.topk},
        latent(true),
        listing{.topk = spec.topk.value_or(0),
                .extra_topk = spec.extra_topk.value_or(0),
                .compress_ratio = spec.compress_ratio.value_or(0)} {
    // A window alone is a mask rule. Beside extra keys, it is the first part of each list.
    if (listing.has_extra()) {
      listing.window = spec.window.value_or(0);
    } else if (spec.window > 0) {
      variant = {.window = {.left = spec.window.value_or(1) - 1, .right = 0}};
    }
  }

  /// Whether each token has its own list of keys.
  [[nodiscard]] constexpr bool sparse() const { return listing.topk > 0 || listing.window > 0; }
  [[nodiscard]] constexpr const Format& format() const { return format_of(kv_format); }

  /// How many of a key's channels are its value too.
  [[nodiscard]] constexpr std::int64_t latent_dim() const { return latent ? v_dim() : 0; }

  /// The last sizes of the caches.
  [[nodiscard]] constexpr std::int64_t k_size() const {
    return format().row_size(head_dim, latent_dim());
  }
  [[nodiscard]] constexpr std::int64_t v_size() const { return latent ? 0 : v_row_size(); }

  bool latent = false;  ///< Whether it is MLA, and so has no cache of values.
  Listing listing;
};

/// A recurrent layer in which each head's state is a matrix that maps keys to values: the gated
/// delta rule, or Mamba2, whose query, key and value are C, B and x.
struct ScanLayer {
  /// Whether a token first takes off its value what the state already recalls for its key. The
  /// state is then [key_dim, value_dim], and otherwise [value_dim, key_dim].
  bool delta;
  std::int64_t heads;
  std::int64_t key_heads;  ///< Each serves the same number of heads.
  std::int64_t key_dim;
  std::int64_t value_dim;
  DType dtype;
  bool normalize = false;  ///< Whether queries and keys are first divided by their lengths.
};

/// How a step's queries find their keys. As a layer, it has write slots and nothing else.
struct Paging {
  std::int64_t block_size = 0;  ///< 0 for a recurrent layer, which has no keys.
  Variant variant = {};
  Shard shard = {};
  /// Whether the keys come later, in lists, so that bind cannot tell which pages will be read.
  bool listed = false;
};

using Layer = std::variant<AttentionLayer, IndexerSpec, ScanLayer, Conv1dSpec, Paging>;
/// For a back end's refusals.
inline constexpr const char* kLayerNames[] = {"attention", "the indexer", "scans",
                                              "the convolution", "batch_slots"};
static_assert(std::size(kLayerNames) == std::variant_size_v<Layer>);

struct StepPlan {
  Layer layer;
  Limits limits;      ///< For a recurrent layer, num_blocks counts the state slots.
  bool split = true;  ///< Only benchmarks turn it off, to keep each row in one task.

  [[nodiscard]] Paging paging() const;
  /// Of all that a bound step depends on.
  [[nodiscard]] std::uint64_t hash() const;
};

}  // namespace octavo
