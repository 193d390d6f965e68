// The QK microkernels. T is what one lane multiplies at a time: a channel, or a BFloat16Pair.
#pragma once

#include "cpu/kernels/loops.h"
#include "cpu/kernels/rows.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

template <class T>
Vec multiply_add(Vec a, Vec b, Vec c) {
#ifdef OCTAVO_BF16_DOT
  if constexpr (std::is_same_v<T, BFloat16Pair>) return dot_pairs(a, b, c);
#endif
  return fma(a, b, c);
}

/// Calls `body(element, vector)` for each vector of a row, the last one filled up with zeros.
template <class T, class Body>
void for_each_vector(const Rows& rows, int index, const Body& body) {
  const T* row = row_of<T>(rows, index);
  const int count = elements_in<T>(rows);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, load(row + i));
  if (i < count) body(i, load_first(row + i, count - i));
}

// Narrow panels. Queries are packed as [vector][row][lane].

template <class T>
void pack_narrow(Rows queries, int /*width*/, float* packed) {
  for (int row = 0; row < queries.count; ++row) {
    for_each_vector<T>(queries, row, [&](int element, Vec v) {
      store(v, packed + (element * queries.count) + (row * kLanes));
    });
  }
}

// Each accumulator is one key by one row. Half of the registers are enough to keep two FMA ports of
// latency 4 busy, and they sum into whole vectors of scores.
template <class T, int kRows>
[[gnu::flatten]] void score_narrow(const float* packed, Rows keys, float scale, float* scores,
                                   Prefetcher& prefetcher) {
  constexpr int kSums = kRegisters / 2;
  constexpr int kWidth = kRows == 3 ? 4 : kRows;
  constexpr int kKeys = kSums / kWidth;
  const int vectors = elements_in<T>(keys) / kLanes;
  const int rest = elements_in<T>(keys) % kLanes;
  Prefetcher ahead = prefetcher;
  for (int first = 0; first < keys.count; first += kKeys, scores += kSums) {
    const T* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<T>(keys, first + j); });
    Vec sums[kSums];
    unroll<kSums>([&](int i) { sums[i] = splat(0); });

    const auto add = [&](std::ptrdiff_t vector, const auto& load_key) {
      Vec query[kRows];
      unroll<kRows>(
          [&](int r) { query[r] = in_register(load(packed + (((vector * kRows) + r) * kLanes))); });
      unroll<kKeys>([&](int j) {
        const Vec k = load_key(key[j] + (vector * kLanes));
        unroll<kRows>([&](int r) {
          sums[(j * kWidth) + r] = multiply_add<T>(query[r], k, sums[(j * kWidth) + r]);
        });
      });
    };
    paced<kKeys * kLanes * sizeof(T)>(vectors, ahead, [&](std::ptrdiff_t vector) {
      add(vector, [](const T* at) { return load(at); });
    });
    if constexpr (kLanes > kHeadDimStep) {
      if (rest > 0) add(vectors, [&](const T* at) { return load_first(at, rest); });
    }

    unroll<kSums / kLanes>([&](int i) {
      store(lane_sums(sums + (i * kLanes)) * splat(scale), scores + (i * kLanes));
    });
  }
  prefetcher = ahead;
}

template <class T>
void score_narrow(const float* packed, int rows, Rows keys, float scale, float* scores,
                  Prefetcher& ahead) {
  with_constant<kNarrowPanelRows>(rows, [&](auto count) {
    score_narrow<T, decltype(count)::value>(packed, keys, scale, scores, ahead);
  });
}

// Wide panels. Queries are packed as [element][row], and the keys have been staged.

template <class T>
void pack_wide(Rows queries, int width, float* packed) {
  const int count = elements_in<T>(queries);
  if (queries.count < width) std::memset(packed, 0, sizeof(float) * count * width);
  for (int row = 0; row < queries.count; ++row) {
    for_each_vector<T>(queries, row, [&](int element, Vec v) {
      float lanes[kLanes];
      store(v, lanes);
      for (int lane = 0; lane < kLanes && element + lane < count; ++lane) {
        packed[((element + lane) * width) + row] = lanes[lane];
      }
    });
  }
}

// Each accumulator is one key by a vector of rows: 3 vectors by 4 keys, with 3 queries and a
// broadcast key, are all of 16 registers. A single vector needs 8 keys to cover the FMA's latency.
template <class T, int kVectors>
[[gnu::flatten]] void score_wide(const float* packed, Rows keys, float scale, float* scores,
                                 Prefetcher& prefetcher) {
  constexpr int kKeys = kRegisters == 16 && kVectors > 1 ? 4 : 8;
  constexpr int kWidth = kVectors * kLanes;
  Prefetcher ahead = prefetcher;
  for (int first = 0; first < keys.count; first += kKeys, scores += kKeys * kWidth) {
    const float* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<float>(keys, first + j); });
    Vec sums[kKeys * kVectors];
    unroll<kKeys * kVectors>([&](int i) { sums[i] = splat(0); });

    paced<kKeys * sizeof(float)>(elements_in<T>(keys), ahead, [&](std::ptrdiff_t element) {
      Vec query[kVectors];
      unroll<kVectors>(
          [&](int v) { query[v] = in_register(load(packed + (element * kWidth) + (v * kLanes))); });
      unroll<kKeys>([&](int j) {
        const Vec k = splat(key[j][element]);
        unroll<kVectors>([&](int v) {
          sums[(j * kVectors) + v] = multiply_add<T>(query[v], k, sums[(j * kVectors) + v]);
        });
      });
    });

    unroll<kKeys * kVectors>([&](int i) { store(sums[i] * splat(scale), scores + (i * kLanes)); });
  }
  prefetcher = ahead;
}

template <class T>
void score_wide(const float* packed, int rows, Rows keys, float scale, float* scores,
                Prefetcher& ahead) {
  with_constant<kWidePanelVectors>((rows + kLanes - 1) / kLanes, [&](auto count) {
    score_wide<T, decltype(count)::value>(packed, keys, scale, scores, ahead);
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
