// The rules of the indexer that every back end goes by.
#pragma once

#include <bit>
#include <cstdint>

#include "octavo/indexer.h"
#include "octavo/mla.h"
#include "schedule/visibility.h"

namespace octavo {

/// The indexer's keys are stored as append_mla stores plain rows.
constexpr MlaSpec storage_of(const IndexerSpec& spec) {
  return {spec.heads, spec.head_dim, spec.head_dim, spec.block_size, spec.dtype};
}

/// A score as an integer of the same order. Both zeros are equal, and every NaN is the largest.
using Rank = std::uint32_t;

/// Below the rank of any score.
inline constexpr Rank kNoRank = 0;

OCTAVO_PORTABLE constexpr Rank rank_of(float score) {
  const auto bits = std::bit_cast<std::int32_t>(score + 0.0F);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return static_cast<Rank>((bits ^ ((bits >> 31) | INT32_MIN)) | -std::int32_t{is_nan});
}

/// The entry after a query's kept ones: with a tail, the group of which it sees a part; or else -1.
OCTAVO_PORTABLE constexpr std::int32_t tail_of(const IndexerVariant& variant, Visibility visibility,
                                               std::int32_t query) {
  if (!variant.tail) return -1;
  visibility.shard = {};  // To count positions, and not groups.
  const KeyRange positions = visibility.reach(query);
  const auto ratio = static_cast<std::int32_t>(variant.compress_ratio);
  return positions.empty() || positions.end % ratio == 0 ? -1 : positions.end / ratio;
}

}  // namespace octavo
