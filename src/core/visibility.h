// Which keys a query sees, and how they are cut into segments.
//
// The checks, the scheduler, the kernels and the merge all ask here, so they cannot disagree.
// Everything is constexpr and free of state, so that any back end can call it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/arithmetic.h"

namespace octavo {

/// The positions [begin, end).
struct KeyRange {
  std::int32_t begin = 0;
  std::int32_t end = 0;

  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] constexpr std::int32_t size() const { return std::max(end - begin, 0); }
  [[nodiscard]] constexpr bool covers(KeyRange other) const {
    return begin <= other.begin && other.end <= end;
  }
  friend constexpr KeyRange operator&(KeyRange a, KeyRange b) {
    return {.begin = std::max(a.begin, b.begin), .end = std::min(a.end, b.end)};
  }
};

struct Sequence {
  std::int32_t query_len = 0;
  std::int32_t kv_len = 0;
  std::int32_t causal = 0;
};

/// The keys that one query of the step sees. Neither end falls as `query` rises.
constexpr KeyRange visible_keys(const Sequence& sequence, std::int32_t query) {
  const std::int32_t position = sequence.kv_len - sequence.query_len + query;
  return {.begin = 0, .end = sequence.causal != 0 ? std::max(position + 1, 0) : sequence.kv_len};
}

/// What a run of queries sees.
struct Sight {
  KeyRange any;  ///< Seen by at least one of them.
  KeyRange all;  ///< Seen by every one, so free of masks.
};

constexpr Sight sight_of(const Sequence& sequence, std::int32_t first, std::int32_t last) {
  const KeyRange low = visible_keys(sequence, first);
  const KeyRange high = visible_keys(sequence, last);
  return {.any = {.begin = low.begin, .end = high.end},
          .all = {.begin = high.begin, .end = low.end}};
}

/// The keys that the step reads. Every other slot of the sequence is padding.
constexpr KeyRange needed_keys(const Sequence& sequence) {
  return sight_of(sequence, 0, sequence.query_len - 1).any;
}

/// Segments of equal length that start on tile boundaries and cover the needed keys once.
struct SegmentGrid {
  KeyRange keys;
  std::int32_t origin = 0;
  std::int32_t length = 0;
  std::int32_t count = 0;

  constexpr KeyRange operator[](std::int32_t segment) const {
    const std::int32_t begin = origin + (segment * length);
    return keys & KeyRange{.begin = begin, .end = begin + length};
  }
};

/// Enough to occupy a large processor with one KV head of one request.
inline constexpr std::int32_t kMaxSegments = 64;

/// A longer step has work for every thread in its rows alone.
inline constexpr std::int32_t kMaxSplitQueries = 256;

/// The grid follows from the sequence and its tile alone, never from the batch or the threads.
/// That is what keeps a request's bits its own.
constexpr SegmentGrid segment_grid(const Sequence& sequence, std::int32_t tile_keys,
                                   std::int32_t min_length, bool split) {
  const KeyRange keys = needed_keys(sequence);
  const std::int32_t origin = keys.begin / tile_keys * tile_keys;
  const std::int32_t span = std::max(keys.end - origin, 1);
  const std::uint32_t most = split && sequence.query_len <= kMaxSplitQueries
                                 ? std::clamp(span / min_length, 1, kMaxSegments)
                                 : 1;
  // A power of two shares out evenly among the usual numbers of threads.
  const auto wanted = static_cast<std::int32_t>(std::bit_floor(most));
  const std::int32_t length = round_up(ceil_div(span, wanted), tile_keys);
  return {.keys = keys, .origin = origin, .length = length, .count = ceil_div(span, length)};
}

}  // namespace octavo
