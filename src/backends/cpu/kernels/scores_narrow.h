// The QK microkernel of a narrow panel, where a vector holds elements of one key.
#pragma once

#include "backends/cpu/kernels/lanes.h"
#include "backends/cpu/kernels/score_order.h"

namespace octavo::cpu::OCTAVO_TARGET {

static_assert(kScoreChains == kLanes);

// Queries are packed as [vector][row][lane], and loaded just as keys are: two vectors at a time,
// and then what is left.
//
// A full panel is packed askew: lane i of "row" r belongs to row r ^ (i % 4). Its four sums with a
// key then come together by swaps of lanes alone, where straight rows need a transpose.

template <class T, class Key>
[[gnu::flatten]] void pack_narrow(const Rows& queries, int width, float* packed) {
  const int count = elements_in<T>(queries);
  const auto put = [&](int element, Vec* rows) {
    if (width == kNarrowPanelRows) skew<kNarrowPanelRows>(rows);
    unroll<kNarrowPanelRows>([&](int row) {
      if (row < width) store(rows[row], packed + (element * width) + (row * kLanes));
    });
  };
  int i = 0;
  for (; i + (2 * kLanes) <= count; i += 2 * kLanes) {
    Vec first[kNarrowPanelRows];
    Vec second[kNarrowPanelRows];
    unroll<kNarrowPanelRows>([&](int row) {
      Vec two[2] = {};
      if (row < queries.count) load_two(row_of<T>(queries, row) + i, two);
      if constexpr (channels_in_turn(T{}) != channels_in_turn(Key{})) {
        to_channel_order(T{}, two);
        to_channel_order(Key{}, two);  // On up to 8 lanes, it is its own inverse.
      }
      first[row] = two[0];
      second[row] = two[1];
    });
    put(i, first);
    put(i + kLanes, second);
  }
  for (Vec rows[kNarrowPanelRows]; i < count; i += kLanes) {
    load_column<T, kNarrowPanelRows>(queries, 0, i, rows);
    put(i, rows);
  }
}

// Each accumulator is one key by one row. Half of the registers are enough to keep two FMA ports of
// latency 4 busy, and they sum into whole vectors of scores.
inline constexpr int kSums = kRegisters / 2;

// Two vectors of each key of a block.
template <class T, int kRows>
inline constexpr int kBytesPerTwo = kSums / kRows * 2 * kLanes * sizeof(T);

template <class T, int kRows, Loop kLoop>
[[gnu::flatten, gnu::noinline]] void score_narrow(const float* packed, const Rows& keys,
                                                  float scale, float* scores,
                                                  Prefetcher& prefetcher) {
  constexpr bool kAskew = kRows == kNarrowPanelRows;

  constexpr int kKeys = kSums / kRows;
  constexpr int kTogether = kRegisters / 8;
  const int count = elements_in<T>(keys);
  const int twos = count / (2 * kLanes);
  LocalAhead<Prefetcher, T, kRows> ahead{prefetcher};
  // Summing lanes is a long chain of latencies, so all but its first link wait until all blocks can
  // do it side by side.
  Vec unsummed[kTileKeys * (kAskew ? kRows / 2 : kRows)];
  Vec* end = unsummed;
  const std::ptrdiff_t offset = keys.offset;
  for (const std::byte *const *at = keys.at, *const *last = at + keys.count; at < last;
       at += kKeys) {
    const T* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = reinterpret_cast<const T*>(at[j] + offset); });
    Vec sums[kSums];
    unroll<kSums>([&](int i) { sums[i] = splat(0); });

    // Adds one vector of each of kTogether keys from `j` on, which is as many as registers allow.
    const auto add = [&](std::ptrdiff_t element, int j, const Vec* k, int k_stride)
                         __attribute__((always_inline)) {
                           unroll<kRows>([&](int r) {
                             const Vec query = load(packed + (element * kRows) + (r * kLanes));
                             unroll<kTogether>([&](int i) {
                               add_products<T>(sums[((j + i) * kRows) + r], query, k[i * k_stride]);
                             });
                           });
                         };
    paced<kBytesPerTwo<T, kRows>, kLoop>(twos, ahead, [&](std::ptrdiff_t two) {
      const std::ptrdiff_t element = two * 2 * kLanes;
      unroll<kKeys / kTogether>([&](int group) {
        Vec k[2 * kTogether];
        unroll<kTogether>(
            [&](int i) { load_two(key[(group * kTogether) + i] + element, k + (2 * i)); });
        add(element, group * kTogether, k, 2);
        add(element + kLanes, group * kTogether, k + 1, 2);
      });
    });
    for (int element = twos * 2 * kLanes; kLoop != Loop::kWhole && element < count;
         element += kLanes) {
      unroll<kKeys / kTogether>([&](int group) {
        Vec k[kTogether];
        unroll<kTogether>([&](int i) {
          k[i] = load_up_to(key[(group * kTogether) + i] + element, count - element);
        });
        add(element, group * kTogether, k, 1);
      });
    }

    if constexpr (kAskew) {
      unroll<kSums / 2>([&](int i) { *end++ = sums[2 * i] + swap_lanes<1>(sums[(2 * i) + 1]); });
    } else {
      unroll<kSums>([&](int i) { *end++ = sums[i]; });
    }
  }
  for (const Vec* at = unsummed; at < end; at += kAskew ? kLanes / 2 : kLanes, scores += kLanes) {
    if constexpr (kAskew) {
      Vec quads[kLanes / 4];
      unroll<kLanes / 4>([&](int j) { quads[j] = at[2 * j] + swap_lanes<2>(at[(2 * j) + 1]); });
      store(quad_sums(quads) * splat(scale), scores);
    } else {
      store(lane_sums(at) * splat(scale), scores);
    }
  }
  prefetcher = ahead;
}

template <class T>
void score_narrow(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                  Prefetcher& ahead) {
  if (rows == 1) return score_narrow<T, 1, Loop::kRagged>(packed, keys, scale, scores, ahead);
  if (rows == 2) return score_narrow<T, 2, Loop::kRagged>(packed, keys, scale, scores, ahead);
  // A block is so short that even passing by the loops for its last channels costs a twentieth.
  constexpr int kRows = kNarrowPanelRows;
  if (elements_in<T>(keys) % (calls_per_step(kBytesPerTwo<T, kRows>) * 2 * kLanes) == 0)
    return score_narrow<T, kRows, Loop::kWhole>(packed, keys, scale, scores, ahead);
  score_narrow<T, kRows, Loop::kRagged>(packed, keys, scale, scores, ahead);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
