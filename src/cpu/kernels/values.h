// The PV microkernel. It visits only the keys that it is given: a weight of zero would not hide
// the others, because 0 * NaN is NaN.
#pragma once

#include "cpu/kernels/loops.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

// Rows that share each load of a value. 6 rows by 2 vectors, with those 2 vectors, a weight and a
// constant for widening, are all of 16 registers.
inline constexpr int kValueRows = 6;

constexpr int strip_vectors(int rows) {
  if (kRegisters == 32) return rows <= 2 ? 8 : 4;
  return rows == 1 ? 8 : rows < 4 ? 6 - rows : 2;
}

struct Accumulation {
  Weights weights;
  Rows values;
  const float* rescale;
  float* sums;
  std::ptrdiff_t stride;
};

// One strip of channels, for the rows from `first` up to `last` in blocks of kRows. The tile is
// summed on its own and added at the end, which both rescales for free and rounds less.
template <class T, int kRows, int kVectors, class Ahead, class Load>
void accumulate_strip(const Accumulation& job, int first, int last, int channel, Ahead& ahead,
                      const Load& load_value) {
  const std::ptrdiff_t width = job.weights.width;
  const std::byte* const* const values = job.values.at;
  const std::ptrdiff_t offset = job.values.offset + (channel * std::ptrdiff_t{sizeof(T)});
  for (int row = first; row < last; row += kRows) {
    Vec sums[kRows * kVectors];
    unroll<kRows * kVectors>([&](int i) { sums[i] = splat(0); });

    const float* weights = job.weights.at + row;
    paced<kVectors * kLanes * sizeof(T)>(job.values.count, ahead, [&](std::ptrdiff_t key) {
      const T* at = reinterpret_cast<const T*>(values[key] + offset);
      Vec value[kVectors];
      unroll<kVectors>([&](int v) { value[v] = load_value(at + (v * kLanes)); });
      unroll<kRows>([&](int r) {
        const Vec weight = splat(weights[r]);
        unroll<kVectors>([&](int v) {
          sums[(r * kVectors) + v] = fma(weight, value[v], sums[(r * kVectors) + v]);
        });
      });
      weights += width;
    });

    unroll<kRows>([&](int r) {
      const Vec rescale = splat(job.rescale[row + r]);
      float* to = job.sums + ((row + r) * job.stride) + channel;
      unroll<kVectors>([&](int v) {
        store(fma(load(to + (v * kLanes)), rescale, sums[(r * kVectors) + v]), to + (v * kLanes));
      });
    });
  }
}

// The channels from `channel` on, in the widest strips that fit.
template <class T, int kRows, int kVectors, class Ahead>
void accumulate_strips(const Accumulation& job, int first, int last, int channel, Ahead& ahead) {
  const int channels = job.values.channels;
  for (; channel + (kVectors * kLanes) <= channels; channel += kVectors * kLanes) {
    accumulate_strip<T, kRows, kVectors>(job, first, last, channel, ahead,
                                         [](const T* at) { return load(at); });
  }
  if (channel == channels) return;
  if constexpr (kVectors > 1) {
    accumulate_strips<T, kRows, (kVectors + 1) / 2>(job, first, last, channel, ahead);
  } else if constexpr (kLanes > kHeadDimStep) {
    accumulate_strip<T, kRows, 1>(job, first, last, channel, ahead,
                                  [&](const T* at) { return load_first(at, channels - channel); });
  }
}

template <class T, int kRows, class Ahead>
[[gnu::flatten]] void accumulate_rows(const Accumulation job, int first, int last, Ahead& shared) {
  Ahead ahead = shared;
  accumulate_strips<T, kRows, strip_vectors(kRows)>(job, first, last, 0, ahead);
  shared = ahead;
}

template <class T>
void accumulate_narrow(Weights weights, Rows values, const float* rescale, float* sums, int stride,
                       Prefetcher& ahead) {
  with_constant<kNarrowPanelRows>(weights.rows, [&](auto rows) {
    accumulate_rows<T, decltype(rows)::value>({weights, values, rescale, sums, stride}, 0,
                                              weights.rows, ahead);
  });
}

// This loop has no issue slots to spare, and the QK loop takes enough steps for both.
inline void accumulate_wide(Weights weights, Rows values, const float* rescale, float* sums,
                            int stride, Prefetcher& /*ahead*/) {
  NoPrefetch none;
  const Accumulation job{weights, values, rescale, sums, stride};
  const int rest = weights.rows % kValueRows;
  const int whole = weights.rows - rest;
  if (whole > 0) accumulate_rows<float, kValueRows>(job, 0, whole, none);
  if (rest == 0) return;
  with_constant<kValueRows - 1>(rest, [&](auto rows) {
    accumulate_rows<float, decltype(rows)::value>(job, whole, weights.rows, none);
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
