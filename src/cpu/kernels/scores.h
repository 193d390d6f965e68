// The QK microkernels. T is what one lane multiplies at a time: a channel, or a BFloat16Pair.
#pragma once

#include "cpu/kernels/loops.h"
#include "cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_TARGET {

template <class T>
void add_products(Vec& sum, Vec a, Vec b) {
#ifdef OCTAVO_BF16_DOT
  if constexpr (std::is_same_v<T, BFloat16Pair>) {
    sum = dot_pairs(a, b, sum);
    return;
  }
#endif
  add_product(sum, a, b);
}

/// A vector of a row that has `left` more elements, filled up with zeros.
template <class T>
Vec load_up_to(const T* from, int left) {
  return left < kLanes ? load_first(from, left) : load(from);
}

// Narrow panels. Queries are packed as [vector][row][lane], and loaded just as keys are: two
// vectors at a time, and then what is left.

template <class T, class Key>
void pack_narrow(const Rows& queries, int /*width*/, float* packed) {
  const int count = elements_in<T>(queries);
  for (int row = 0; row < queries.count; ++row) {
    const T* query = row_of<T>(queries, row);
    const auto put = [&](int element, Vec v) {
      store(v, packed + (element * queries.count) + (row * kLanes));
    };
    int i = 0;
    // Keys of another type than the queries widen in the channels' own order.
    for (Vec two[2]; std::is_same_v<T, Key> && i + (2 * kLanes) <= count; i += 2 * kLanes) {
      load_two(query + i, two);
      put(i, two[0]);
      put(i + kLanes, two[1]);
    }
    for (; i < count; i += kLanes) put(i, load_up_to(query + i, count - i));
  }
}

// Each accumulator is one key by one row. Half of the registers are enough to keep two FMA ports of
// latency 4 busy, and they sum into whole vectors of scores.
template <class T, int kRows>
[[gnu::flatten]] void score_narrow(const float* packed, const Rows& keys, float scale,
                                   float* scores, Prefetcher& prefetcher) {
  constexpr int kSums = kRegisters / 2;
  constexpr int kWidth = kRows == 3 ? 4 : kRows;
  constexpr int kKeys = kSums / kWidth;
  constexpr int kTogether = kRegisters / 8;
  const int count = elements_in<T>(keys);
  const int twos = count / (2 * kLanes);
  Prefetcher ahead = prefetcher;
  // Summing lanes is a long chain of latencies, so it waits until all blocks can do it side by
  // side.
  Vec unsummed[kMaxTileKeys * kWidth];
  Vec* end = unsummed;
  for (int first = 0; first < keys.count; first += kKeys) {
    const T* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<T>(keys, first + j); });
    Vec sums[kSums];
    unroll<kSums>([&](int i) { sums[i] = splat(0); });

    // Adds one vector of each of kTogether keys from `j` on, which is as many as registers allow.
    const auto add = [&](std::ptrdiff_t element, int j, const Vec* k, int k_stride) {
      unroll<kRows>([&](int r) {
        const Vec query = load(packed + (element * kRows) + (r * kLanes));
        unroll<kTogether>(
            [&](int i) { add_products<T>(sums[((j + i) * kWidth) + r], query, k[i * k_stride]); });
      });
    };
    paced<kKeys * 2 * kLanes * sizeof(T)>(twos, ahead, [&](std::ptrdiff_t two) {
      const std::ptrdiff_t element = two * 2 * kLanes;
      unroll<kKeys / kTogether>([&](int part) {
        Vec k[2 * kTogether];
        unroll<kTogether>(
            [&](int i) { load_two(key[(part * kTogether) + i] + element, k + (2 * i)); });
        add(element, part * kTogether, k, 2);
        add(element + kLanes, part * kTogether, k + 1, 2);
      });
    });
    for (int element = twos * 2 * kLanes; element < count; element += kLanes) {
      unroll<kKeys / kTogether>([&](int part) {
        Vec k[kTogether];
        unroll<kTogether>([&](int i) {
          k[i] = load_up_to(key[(part * kTogether) + i] + element, count - element);
        });
        add(element, part * kTogether, k, 1);
      });
    }

    unroll<kSums>([&](int i) { *end++ = sums[i]; });
  }
  for (const Vec* at = unsummed; at < end; at += kLanes, scores += kLanes) {
    store(lane_sums(at) * splat(scale), scores);
  }
  prefetcher = ahead;
}

template <class T>
void score_narrow(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                  Prefetcher& ahead) {
  with_constant<kNarrowPanelRows>(rows, [&](auto count) {
    score_narrow<T, decltype(count)::value>(packed, keys, scale, scores, ahead);
  });
}

// Wide panels. Queries are packed as [element][row], and the keys have been staged.

template <class T>
void pack_wide(const Rows& queries, int width, float* packed) {
  const int count = elements_in<T>(queries);
  if (queries.count < width) std::memset(packed, 0, sizeof(float) * count * width);
  for (int row = 0; row < queries.count; ++row) {
    for (int element = 0; element < count; element += kLanes) {
      float lanes[kLanes];
      store(load_up_to(row_of<T>(queries, row) + element, count - element), lanes);
      for (int lane = 0; lane < kLanes && element + lane < count; ++lane) {
        packed[((element + lane) * width) + row] = lanes[lane];
      }
    }
  }
}

// Each accumulator is one key by a vector of rows: 3 vectors by 4 keys, with 3 queries and a
// broadcast key, are all of 16 registers. A single vector needs 8 keys to cover the FMA's latency.
template <class T, int kVectors>
[[gnu::flatten]] void score_wide(const float* packed, const Rows& keys, int begin, int count,
                                 float scale, float* scores, Prefetcher& prefetcher) {
  constexpr int kKeys = kRegisters == 16 && kVectors > 1 ? 4 : 8;
  constexpr int kWidth = kVectors * kLanes;
  packed += begin * kWidth;
  Prefetcher ahead = prefetcher;
  for (int first = 0; first < keys.count; first += kKeys, scores += kKeys * kWidth) {
    const float* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<float>(keys, first + j) + begin; });
    Vec sums[kKeys * kVectors];
    unroll<kKeys * kVectors>([&](int i) { sums[i] = splat(0); });

    // The driver counts a float for each channel.
    constexpr int kChannels = std::is_same_v<T, BFloat16Pair> ? 2 : 1;
    paced<kKeys * kChannels * sizeof(float)>(count, ahead, [&](std::ptrdiff_t element) {
      Vec query[kVectors];
      unroll<kVectors>([&](int v) { query[v] = load(packed + (element * kWidth) + (v * kLanes)); });
      unroll<kKeys>([&](int j) {
        const Vec k = splat(key[j][element]);
        unroll<kVectors>([&](int v) { add_products<T>(sums[(j * kVectors) + v], query[v], k); });
      });
    });

    unroll<kKeys * kVectors>([&](int i) {
      float* to = scores + (i * kLanes);
      store(begin == 0 ? sums[i] * splat(scale) : fma(sums[i], splat(scale), load(to)), to);
    });
  }
  prefetcher = ahead;
}

// A long row is multiplied in parts, whose queries stay in L1 and whose sums round less.
inline constexpr int kPartElements = 192;

template <class T>
void score_wide(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                Prefetcher& ahead) {
  const int elements = elements_in<T>(keys);

  with_constant<kWidePanelVectors>((rows + kLanes - 1) / kLanes, [&](auto vectors) {
    for (int begin = 0; begin < elements; begin += kPartElements) {
      const int count = elements - begin < kPartElements ? elements - begin : kPartElements;
      score_wide<T, decltype(vectors)::value>(packed, keys, begin, count, scale, scores, ahead);
    }
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
