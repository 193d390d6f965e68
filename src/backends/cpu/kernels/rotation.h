// The rotation of the integer formats, as formats/integer.h defines it.
#pragma once

#include "backends/cpu/kernels/lanes.h"
#include "backends/cpu/kernels/rows.h"
#include "formats/integer.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// Multiplies a row by S, and by `factor`.
template <class T>
void flip_signs(const T* from, float factor, float* to, int count) {
  struct Signs {
    float at[kMaxHeadDim];
  };
  static constexpr Signs kSigns = [] {
    Signs signs{};
    for (int i = 0; i < kMaxHeadDim; ++i) signs.at[i] = formats::Rotation::sign(i);
    return signs;
  }();
  for (int i = 0; i < count; i += kLanes)
    store(load(from + i) * (load(kSigns.at + i) * splat(factor)), to + i);
}

template <int kBit = 1>
[[gnu::always_inline]] inline Vec hadamard_of_lanes(Vec v) {
  v = swap_lanes<kBit>(v) + pick<kBit>(v, -v);
  if constexpr (2 * kBit < kLanes) return hadamard_of_lanes<2 * kBit>(v);
  return v;
}

/// Multiplies a row by H. Every back end takes the butterflies in this order, nearest first, and so
/// writes the same bytes.
inline void hadamard(float* row, int count) {
  for (int i = 0; i < count; i += kLanes) store(hadamard_of_lanes(load(row + i)), row + i);
  for (int apart = kLanes; apart < formats::Rotation::block(count); apart *= 2) {
    for (float* first = row; first < row + count; first += 2 * apart) {
      for (float* at = first; at < first + apart; at += kLanes) {
        const Vec a = load(at);
        const Vec b = load(at + apart);
        store(a + b, at);
        store(a - b, at + apart);
      }
    }
  }
}

/// `to = factor * H S from`, for a row of type T.
template <class T>
void rotate(const std::byte* from, float factor, float* to, int count) {
  flip_signs(reinterpret_cast<const T*>(from), factor, to, count);
  hadamard(to, count);
}

inline void rotate_back(float* row, int count) {
  hadamard(row, count);
  flip_signs(row, 1, row, count);
}

/// A rotated query's product with a stored key is that of the two as they were.
template <class T>
void rotate_queries(const Rows& queries, float* staged, int stride) {
  for (int i = 0; i < queries.count; ++i, staged += stride)
    rotate<T>(row_of<std::byte>(queries, i), 1, staged, queries.channels);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
