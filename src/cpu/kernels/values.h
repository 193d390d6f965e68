// The PV microkernel. It visits only the keys that it is given: a weight of zero would not hide
// the others, because 0 * NaN is NaN.
#pragma once

#include "cpu/kernels/loops.h"

namespace octavo::cpu::OCTAVO_TARGET {

// Rows that share each load of a value. 6 rows by 2 vectors, with those 2 vectors, a weight and a
// constant for widening, are all of 16 registers.
inline constexpr int kValueRows = 6;

constexpr int strip_vectors(int rows) {
  if (kRegisters == 32) return rows <= 2 ? 8 : 4;
  return rows == 1 ? 8 : rows < 4 ? 6 - rows : 2;
}

// A wide panel's values are staged at even steps, which saves looking up each key's address.
template <bool kWide>
struct Accumulation {
  [[nodiscard]] const std::byte* row(std::ptrdiff_t key) const {
    return kWide ? first + (key * step) : values[key];
  }

  const float* weights;
  std::ptrdiff_t width;
  const std::byte* const* values;
  const std::byte* first;
  std::ptrdiff_t step;
  std::ptrdiff_t offset;
  int keys;
  int channels;
  const float* rescale;
  float* sums;
  std::ptrdiff_t stride;
  int first_row;
  int last_row;
};

// One strip of channels, for all rows in blocks of kRows. The tile is
// summed on its own and added at the end, which both rescales for free and rounds less.
template <class T, int kRows, int kVectors, bool kWide, class Ahead, class Load>
[[gnu::always_inline]] inline void accumulate_strip(const Accumulation<kWide>& job, int channel,
                                                    Ahead& ahead, const Load& load_odd) {
  const std::ptrdiff_t offset = job.offset + (channel * std::ptrdiff_t{sizeof(T)});
  for (int row = job.first_row; row < job.last_row; row += kRows) {
    Vec sums[kRows * kVectors];
    unroll<kRows * kVectors>([&](int i) { sums[i] = splat(0); });

    const float* weights = job.weights + row;
    // Narrower strips only take the last few channels. Wide panels are fastest two keys at a time.
    paced<kWide ? kBytesPerStep / 2 : kVectors * kLanes * sizeof(T),
          kVectors == strip_vectors(kRows) ? Loop::kRagged : Loop::kRolled>(
        job.keys, ahead, [&](std::ptrdiff_t key) {
          const T* at = reinterpret_cast<const T*>(job.row(key) + offset);
          Vec value[kVectors];
          unroll<kVectors / 2>(
              [&](int two) { load_two(at + (two * 2 * kLanes), value + (2 * two)); });
          if constexpr (kVectors % 2 == 1)
            value[kVectors - 1] = load_odd(at + ((kVectors - 1) * kLanes));
          unroll<kRows>([&](int r) {
            const Vec weight = splat(weights[r]);
            unroll<kVectors>(
                [&](int v) { add_product(sums[(r * kVectors) + v], weight, value[v]); });
          });
          weights += job.width;
        });

    unroll<kRows>([&](int r) {
      unroll<kVectors / 2>(
          [&](int two) { to_channel_order(T{}, sums + (r * kVectors) + (2 * two)); });
      const Vec rescale = splat(job.rescale[row + r]);
      float* to = job.sums + ((row + r) * job.stride) + channel;
      unroll<kVectors>([&](int v) {
        store(fma(load(to + (v * kLanes)), rescale, sums[(r * kVectors) + v]), to + (v * kLanes));
      });
    });
  }
}

// The channels from `channel` on, in the widest strips that fit.
template <class T, int kRows, int kVectors, bool kWide, class Ahead>
[[gnu::always_inline]] inline void accumulate_strips(const Accumulation<kWide>& job, int channel,
                                                     Ahead& ahead) {
  const int channels = job.channels;
  for (; channel + (kVectors * kLanes) <= channels; channel += kVectors * kLanes) {
    accumulate_strip<T, kRows, kVectors>(job, channel, ahead, [](const T* at) { return load(at); });
  }
  if (channel == channels) return;
  if constexpr (kVectors > 1) {
    accumulate_strips<T, kRows, (kVectors + 1) / 2>(job, channel, ahead);
  } else {
    accumulate_strip<T, kRows, 1>(job, channel, ahead,
                                  [&](const T* at) { return load_first(at, channels - channel); });
  }
}

// kWidth is the weights' width if they are one block of rows, and 0 if that is not known.
template <class T, int kRows, int kWidth, class Ahead>
[[gnu::flatten, gnu::noinline]] void accumulate_rows(const Weights& weights, const Rows& values,
                                                     const float* rescale, float* sums, int stride,
                                                     int first, int last, Ahead& shared) {
  // Copies, which no store of a sum can alias.
  constexpr bool kWide = kWidth == 0 && std::is_same_v<Ahead, NoPrefetch>;
  const Accumulation<kWide> job{.weights = weights.at,
                                .width = kWidth > 0 ? kWidth : weights.width,
                                .values = values.at,
                                .first = kWide ? values.at[0] : nullptr,
                                .step = kWide ? values.at[1] - values.at[0] : 0,
                                .offset = values.offset,
                                .keys = values.count,
                                .channels = values.channels,
                                .rescale = rescale,
                                .sums = sums,
                                .stride = stride,
                                .first_row = kWidth > 0 ? 0 : first,
                                .last_row = kWidth > 0 ? kRows : last};
  Ahead ahead = shared;
  accumulate_strips<T, kRows, strip_vectors(kRows)>(job, 0, ahead);
  shared = ahead;
}

template <class T>
void accumulate_narrow(const Weights& weights, const Rows& values, const float* rescale,
                       float* sums, int stride, Prefetcher& ahead) {
  if (ahead.route->steps_in_qk_alone && weights.rows == kNarrowPanelRows) {
    NoPrefetch none;
    return accumulate_rows<T, kNarrowPanelRows, kNarrowPanelRows>(
        weights, values, rescale, sums, stride, 0, kNarrowPanelRows, none);
  }
  with_constant<kNarrowPanelRows>(weights.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    // Three rows or more can only be part of a full-width panel.
    constexpr int kWidth = kRows > kNarrowPanelRows / 2 ? kNarrowPanelRows : 0;
    accumulate_rows<T, kRows, kWidth>(weights, values, rescale, sums, stride, 0, kRows, ahead);
  });
}

// This loop has no issue slots to spare, and the QK loop takes enough steps for both.
inline void accumulate_wide(const Weights& weights, const Rows& values, const float* rescale,
                            float* sums, int stride, Prefetcher& /*ahead*/) {
  NoPrefetch none;
  const int rest = weights.rows % kValueRows;
  const int whole = weights.rows - rest;
  if (whole > 0)
    accumulate_rows<float, kValueRows, 0>(weights, values, rescale, sums, stride, 0, whole, none);
  if (rest == 0) return;
  with_constant<kValueRows - 1>(rest, [&](auto rows) {
    accumulate_rows<float, decltype(rows)::value, 0>(weights, values, rescale, sums, stride, whole,
                                                     weights.rows, none);
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
