// Which keys a query sees.
//
// The checks, the scheduler and the kernels all ask here, so they cannot disagree. Everything is
// free of state, so that any back end can call it, on the host or on a GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "octavo/limits.h"
#include "octavo/shard.h"
#include "octavo/variant.h"

namespace octavo {

/// The keys [begin, end), numbered as they lie in the cache. Without a shard, those are positions.
struct KeyRange {
  std::int32_t begin = 0;
  std::int32_t end = 0;

  [[nodiscard]] OCTAVO_PORTABLE constexpr bool empty() const { return end <= begin; }
  [[nodiscard]] OCTAVO_PORTABLE constexpr std::int32_t size() const {
    return std::max(end - begin, 0);
  }
  [[nodiscard]] OCTAVO_PORTABLE constexpr bool covers(KeyRange other) const {
    return begin <= other.begin && other.end <= end;
  }
  friend OCTAVO_PORTABLE constexpr KeyRange operator&(KeyRange a, KeyRange b) {
    return {.begin = std::max(a.begin, b.begin), .end = std::min(a.end, b.end)};
  }
};

/// The keys that a rank holds of the positions [begin, end).
OCTAVO_PORTABLE constexpr KeyRange local_keys(const Shard& shard, std::int64_t begin,
                                              std::int64_t end) {
  return {.begin = static_cast<std::int32_t>(shard.local(begin)),
          .end = static_cast<std::int32_t>(shard.local(end))};
}

/// What a batch says about one sequence.
struct Lengths {
  std::int32_t query_len = 0;
  std::int32_t kv_len = 0;
  std::int16_t causal = 0;
  std::int16_t branches = 0;  ///< Whether its queries form a tree that is no plain chain.

  std::int32_t shift = 0;     ///< How far q_starts moves the queries from the end of the keys.
  std::int32_t kv_start = 0;  ///< At most kv_len.

  /// The position of query 0.
  [[nodiscard]] OCTAVO_PORTABLE constexpr std::int32_t context() const {
    return kv_len - query_len + shift;
  }

  /// The positions of the queries that are keys too: those that append stores.
  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyRange own() const {
    return KeyRange{.begin = context(), .end = context() + query_len} &
           KeyRange{.begin = kv_start, .end = kv_len};
  }
};

/// From values that have been checked. A negative `q_start` stands for the default.
OCTAVO_PORTABLE constexpr Lengths make_lengths(std::int64_t query_len, std::int64_t kv_len,
                                               bool causal, std::int64_t q_start,
                                               std::int64_t kv_start) {
  return {.query_len = static_cast<std::int32_t>(query_len),
          .kv_len = static_cast<std::int32_t>(kv_len),
          .causal = causal ? std::int16_t{1} : std::int16_t{0},
          .shift = static_cast<std::int32_t>(q_start < 0 ? 0 : q_start - (kv_len - query_len)),
          .kv_start = static_cast<std::int32_t>(std::min(kv_start, kv_len))};
}

OCTAVO_PORTABLE constexpr bool may_be_tree(const Lengths& lengths) {
  return lengths.causal != 0 && lengths.context() >= 0 && lengths.query_len <= kMaxTreeNodes;
}

/// Where append stores the query at `position`, or -1 if it is padding or another rank's.
OCTAVO_PORTABLE constexpr std::int32_t stored_key(const Shard& shard, const Lengths& lengths,
                                                  std::int32_t position) {
  const KeyRange own = lengths.own();
  if (position < own.begin || position >= own.end || !shard.owns(position)) return -1;
  return static_cast<std::int32_t>(shard.local(position));
}

/// What a batch says about one token.
struct Mark {
  /// A tree's nodes are taken in groups of this many, so that a deep tree costs few steps.
  static constexpr std::int32_t kGroup = 32;

  /// Fills in the lineage of a tree's node, from `parent_of(node)`.
  template <class ParentOf>
  OCTAVO_PORTABLE constexpr void trace(std::int64_t node, const ParentOf& parent_of) {
    for (const std::int64_t first = node / kGroup * kGroup; node >= first; node = parent_of(node))
      lineage |= 1U << (node - first);
    above = static_cast<std::int32_t>(node);
  }

  KeyRange range;  ///< The positions of the bidirectional range that it lies in, or none.
  std::uint32_t lineage = 0;  ///< A bit for itself and for each ancestor in its group.
  std::int32_t above = -1;    ///< Its nearest ancestor in an earlier group.
};

/// Bit i stands for key i of some range of at most 64.
using KeyMask = std::uint64_t;

OCTAVO_PORTABLE constexpr KeyMask mask_of(KeyRange part, KeyRange keys) {
  part = part & keys;
  return part.empty() ? 0 : ~KeyMask{0} >> (64 - part.size()) << (part.begin - keys.begin);
}

/// What a run of queries sees.
struct Sight {
  KeyRange any;  ///< No query sees a key outside.
  KeyRange all;  ///< Every query sees every key inside, so no mask is needed.
};

/// The rules for one sequence.
struct Visibility {
  const Variant& variant;
  Lengths lengths;
  /// One for each query. Ranges lie in order and apart.
  const Mark* marks;
  Shard shard = {};

  /// The keys that a query sees, but for a tree's other branches. Every rule admits the query's own
  /// position, so they combine into one range, and neither end falls as `query` rises.
  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyRange reach(std::int32_t query) const {
    return reach(query, marks[query].range);
  }

  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyRange reach(std::int32_t query, KeyRange range) const {
    const std::int64_t position = lengths.context() + query;
    const std::int64_t window_begin = position - variant.window.left.value_or(+kMaxKvLen);
    std::int64_t begin = window_begin;
    if (variant.chunk)
      begin = ((position / *variant.chunk) - variant.chunk_lookback) * *variant.chunk;
    std::int64_t end = position + 1;
    if (lengths.causal == 0) end += variant.window.right.value_or(2 * kMaxKvLen);
    if (!range.empty()) {
      begin = std::min<std::int64_t>(begin, range.begin);
      end = std::max<std::int64_t>(end, range.end);
      if (variant.clamp_ranges) begin = std::max(begin, window_begin);
    }
    return local_keys(shard, std::clamp<std::int64_t>(begin, lengths.kv_start, lengths.kv_len),
                      std::clamp<std::int64_t>(end, lengths.kv_start, lengths.kv_len));
  }

  /// Which of up to 64 keys a query sees.
  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyMask seen(std::int32_t query, KeyRange keys) const {
    const KeyMask reached = mask_of(reach(query), keys);
    return lengths.branches == 0 ? reached : reached & on_branch(query, keys);
  }

  /// Which of up to 64 keys lie on no other branch of a tree than the query's.
  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyMask on_branch(std::int32_t query,
                                                            KeyRange keys) const {
    // A tree hides only its own keys. With q_starts, a range may reach keys that come after them.
    const std::int32_t end = lengths.context() + lengths.query_len;
    KeyMask lineage = ~mask_of(local_keys(shard, lengths.context(), end), keys);
    for (std::int32_t node = query; node >= 0; node = marks[node].above) {
      const std::int32_t first = lengths.context() + (node / Mark::kGroup * Mark::kGroup);
      const KeyRange group = local_keys(shard, first, first + Mark::kGroup);
      if (group.end <= keys.begin) break;
      if (group.begin >= keys.end) continue;
      KeyMask own = marks[node].lineage;
      if (shard.world > 1) {
        KeyMask rest = own;
        own = 0;
        for (std::int32_t position = first, key = 0; rest != 0; ++position, rest >>= 1) {
          if (shard.owns(position)) own |= (rest & 1) << key++;
        }
      }
      const std::int32_t shift = group.begin - keys.begin;
      lineage |= shift < 0 ? own >> -shift : own << shift;
    }
    return lineage;
  }

  [[nodiscard]] OCTAVO_PORTABLE constexpr Sight sight(std::int32_t first, std::int32_t last) const {
    const KeyRange low = reach(first);
    const KeyRange high = reach(last);
    // In a tree, only the root is sure to be everyone's ancestor.
    const std::int32_t all_end =
        lengths.branches == 0 ? low.end
                              : std::min(low.end, local_keys(shard, 0, lengths.context() + 1).end);
    return {.any = {.begin = low.begin, .end = high.end},
            .all = {.begin = high.begin, .end = all_end}};
  }

  /// The keys that the step reads. Every other slot of the sequence is padding.
  [[nodiscard]] OCTAVO_PORTABLE constexpr KeyRange needed() const {
    return sight(0, lengths.query_len - 1).any;
  }
};

}  // namespace octavo
