// Elementwise work on rows of any length.
#pragma once

#include "backends/cpu/kernels/loops.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// A vector of a row that has `left` more elements, filled up with zeros.
template <class T>
Vec load_up_to(const T* from, int left) {
  return left < kLanes ? load_first(from, left) : load(from);
}

template <class T>
void store_up_to(Vec v, T* to, int left) {
  left < kLanes ? store_first(v, to, left) : store(v, to);
}

/// `to[i] = map(from[i])`, touching exactly `count` elements.
template <class From, class To, class Map>
void transform(const From* from, To* to, int count, const Map& map) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(map(load(from + i)), to + i);
  if (i < count) store_first(map(load_first(from + i, count - i)), to + i, count - i);
}

template <class From, class To>
void convert(const From* from, To* to, int count) {
  if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, BFloat16>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    transform(from, to, count, [](Vec v) { return v; });
  }
}

template <class T>
void widen(const std::byte* from, float* to, int count) {
  convert(reinterpret_cast<const T*>(from), to, count);
}

template <class T>
void store_row(const float* from, std::byte* to, int count) {
  convert(from, reinterpret_cast<T*>(to), count);
}

/// Adding 0 makes -0 into 0. The sign of a zero sum depends on the hidden keys beside a row's own.
template <class T>
void store_quotient(const float* from, float divisor, std::byte* to, int count) {
  transform(from, reinterpret_cast<T*>(to), count,
            [&](Vec v) { return (v / splat(divisor)) + splat(0); });
}

inline void blend(float* to, float a, const float* from, float b, int count) {
  const auto mix = [&](Vec x, Vec y) { return fma(x, splat(a), y * splat(b)); };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(mix(load(to + i), load(from + i)), to + i);
  if (const int rest = count - i; rest > 0) {
    store_first(mix(load_first(to + i, rest), load_first(from + i, rest)), to + i, rest);
  }
}

/// The largest magnitude, or NaN if there is one: as integers, NaN's bits are the largest.
inline float largest_magnitude(const float* values, int count) {
  std::int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const std::int32_t bits = __builtin_bit_cast(std::int32_t, values[i]) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return __builtin_bit_cast(float, largest);
}

/// How many elements of type T hold a row's channels.
template <class T>
int elements_in(const Rows& rows) {
  return rows.channels / kChannelsIn<T>;
}

template <class T>
int bytes_of_row(int channels) {
  return channels * static_cast<int>(sizeof(T)) / kChannelsIn<T>;
}

/// A vector from `element` on of each of kCount rows from `first` on, with zeros past the ends.
template <class T, int kCount>
[[gnu::always_inline]] inline void load_column(const Rows& rows, int first, int element, Vec* to) {
  const int left = elements_in<T>(rows) - element;
  unroll<kCount>([&](int i) {
    to[i] =
        first + i < rows.count ? load_up_to(row_of<T>(rows, first + i) + element, left) : splat(0);
  });
}

template <class T>
[[gnu::flatten]] bool are_finite(const Rows& rows) {
  Vec zeros[kLanes] = {};  // Or NaN.
  for (int row = 0; row < rows.count; ++row) {
    const T* from = row_of<T>(rows, row);
    int i = 0;
    for (; i + (4 * kLanes) <= rows.channels; i += 4 * kLanes)
      unroll<4>([&](int v) { zeros[v] = fma(load(from + i + (v * kLanes)), splat(0), zeros[v]); });
    for (; i < rows.channels; i += kLanes)
      zeros[0] = fma(load_up_to(from + i, rows.channels - i), splat(0), zeros[0]);
  }
  zeros[0] += (zeros[1] + zeros[2]) + zeros[3];
  return lane_sums(zeros)[0] == 0;
}

/// Copies a tile into float rows that are `stride` apart.
template <class T>
void stage(const Rows& rows, float* staged, int stride) {
  for (int i = 0; i < rows.count; ++i, staged += stride) {
    widen<T>(rows.at[i] + rows.offset, staged, rows.channels);
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
