// The PV microkernel. Each channel of a row is one chain over a tile's keys, in their order. A
// weight of 0 leaves the chain as it is only if the value is finite, which the driver sees to.
#pragma once

#include "backends/cpu/kernels/loops.h"
#include "backends/cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_TARGET {

// Rows that share each load of a value. 6 rows by 2 vectors, with those 2 vectors, a weight and a
// constant for widening, are all of 16 registers.
inline constexpr int kValueRows = 6;

template <class T>
constexpr int strip_vectors(int rows) {
  if (kRegisters == 32) return rows <= 2 ? 8 : 4;
  if (kIsInteger<T>) return rows <= 2 ? 4 : 2;
  return rows == 1 ? 8 : rows < 4 ? 6 - rows : 2;
}

// How a step of the kernel loads its values. A kernel for T takes one key at a step.
template <class T>
struct Values {
  using Element = T;
  static constexpr int kKeys = 1;

  static void two(const T* const* rows, int channel, Vec* to) { load_two(rows[0] + channel, to); }
  static void sort(Vec* two) { to_channel_order(T{}, two); }
  static Vec one(const T* const* rows, int channel, int left) {
    return load_up_to(rows[0] + channel, left);
  }
};

#ifdef OCTAVO_PAIRED_KEYS
template <class T>
  requires std::is_same_v<T, BFloat16> || std::is_same_v<T, Float8>
struct Values<Pair<T>> {
  using Element = T;
  static constexpr int kKeys = 2;

  static void two(const T* const* rows, int channel, Vec* to) {
    load_two_paired(rows[0] + channel, rows[1] + channel, to);
  }
  static void sort(Vec* two) { to_channel_order(BFloat16{}, two); }
  static Vec one(const T* const* rows, int channel, int left) {
    const auto value = [&](int key) {
      const Vec loaded = load_up_to(rows[key] + channel, left);
      return std::is_same_v<T, Float8> ? loaded * splat(Float8::kGain) : loaded;
    };
    return round_to_pairs(value(0), value(1), kLanes);
  }
};
#endif

#ifdef OCTAVO_INTEGER_DOT
// A row of codes is a multiple of 16 channels.
template <class Code>
  requires kIsInteger<Pair<Code>>
struct Values<Pair<Code>> {
  using Element = Code;
  static constexpr int kKeys = 2;

  static void two(const Code* const* rows, int channel, Vec* to, int count = 2 * kLanes) {
    const int first = channel / kChannelsIn<Code>;
    load_two_paired(rows[0] + first, rows[1] + first, to, count);
  }
  static void sort(Vec* two) { to_channel_order(Code{}, two); }
  static Vec one(const Code* const* rows, int channel, int /*left*/) {
    Vec both[2];
    two(rows, channel, both, kLanes);
    sort(both);
    return both[0];
  }
};
#endif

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
  const float* units;
  Carry carry;
  const float* rescale;
  float* sums;
  std::ptrdiff_t stride;
  int first_row;
  int last_row;
};

// One strip of channels, for all rows in blocks of kRows. The tile is summed on its own and added
// at the end, which both rescales for free and rounds less.
template <class T, int kRows, int kVectors, bool kWide, class Ahead>
[[gnu::always_inline]] inline void accumulate_strip(const Accumulation<kWide>& job, int channel,
                                                    int last_lanes, Ahead& ahead) {
  using Element = typename Values<T>::Element;  // NOLINT(readability-redundant-typename)
  constexpr int kKeys = Values<T>::kKeys;
  constexpr bool kCarries = !kIsInteger<T> && !std::is_same_v<Ahead, NoPrefetch>;
  const std::ptrdiff_t offset = job.offset + bytes_of_row<Element>(channel);
  const auto value_of = [&](std::ptrdiff_t key) {
    return reinterpret_cast<const Element*>(job.row(key) + offset);
  };
  for (int row = job.first_row; row < job.last_row; row += kRows) {
    Vec sums[kRows * kVectors];
    const auto place = [&](int i) {
      return ((row + (i / kVectors)) * job.stride) + channel + (i % kVectors * kLanes);
    };
    if (kCarries && job.carry.resume != nullptr) {
      unroll<kRows * kVectors>([&](int i) { sums[i] = load(job.carry.resume + place(i)); });
    } else {
      unroll<kRows * kVectors>([&](int i) { sums[i] = splat(0); });
    }

    const float* weights = job.weights + row;
    const auto add = [&](const Element* const* at) __attribute__((always_inline)) {
      Vec value[kVectors];
      unroll<kVectors / 2>(
          [&](int two) { Values<T>::two(at, two * 2 * kLanes, value + (2 * two)); });
      if constexpr (kVectors % 2 == 1)
        value[kVectors - 1] = Values<T>::one(at, (kVectors - 1) * kLanes, last_lanes);
      unroll<kRows>([&](int r) {
        const Vec weight = splat(weights[r]);
        unroll<kVectors>(
            [&](int v) { add_products<T>(sums[(r * kVectors) + v], weight, value[v]); });
      });
      weights += job.width;
    };
    // Narrower strips only take the last few channels. Wide panels are fastest two steps at a time.
    paced<kWide ? kBytesPerStep / 2 : kVectors * kLanes * kKeys * kSteppingBytes<T>,
          kVectors == strip_vectors<T>(kRows) ? Loop::kRagged : Loop::kRolled>(
        job.keys / kKeys, ahead, [&](std::ptrdiff_t step) {
          const Element* at[kKeys];
          unroll<kKeys>([&](int i) { at[i] = value_of((step * kKeys) + i); });
          add(at);
        });
    if (!kIsInteger<T> && job.keys % kKeys != 0) {
      static constexpr Element kZeros[kVectors * kLanes] = {};
      const Element* at[] = {value_of(job.keys - 1), kZeros};
      add(at);
    }

    if (kCarries && job.carry.suspend != nullptr) {
      unroll<kRows * kVectors>([&](int i) { store(sums[i], job.carry.suspend + place(i)); });
      continue;
    }
    unroll<kRows>([&](int r) {
      Vec* const own = sums + (r * kVectors);
      unroll<kVectors / 2>([&](int two) { Values<T>::sort(own + (2 * two)); });
      if constexpr (kIsInteger<T>)
        unroll<kVectors>([&](int v) { own[v] = as_floats<T>(own[v]) * splat(job.units[row + r]); });
      const Vec rescale = splat(job.rescale[row + r]);
      float* to = job.sums + ((row + r) * job.stride) + channel;
      unroll<kVectors>(
          [&](int v) { store(fma(load(to + (v * kLanes)), rescale, own[v]), to + (v * kLanes)); });
    });
  }
}

// The channels from `channel` on, in the widest strips that fit.
template <class T, int kRows, int kVectors, bool kWide, class Ahead>
[[gnu::always_inline]] inline void accumulate_strips(const Accumulation<kWide>& job, int channel,
                                                     Ahead& ahead) {
  const int channels = job.channels;
  for (; channel + (kVectors * kLanes) <= channels; channel += kVectors * kLanes) {
    accumulate_strip<T, kRows, kVectors>(job, channel, kLanes, ahead);
  }
  if (channel == channels) return;
  if constexpr (kVectors > (kIsInteger<T> ? 16 / kLanes : 1)) {
    accumulate_strips<T, kRows, (kVectors + 1) / 2>(job, channel, ahead);
  } else if constexpr (!kIsInteger<T>) {
    accumulate_strip<T, kRows, 1>(job, channel, channels - channel, ahead);
  }
}

// kWidth is the weights' width if they are one block of rows, and 0 if that is not known.
template <class T, int kRows, int kWidth, class Ahead>
[[gnu::flatten, gnu::noinline]] void accumulate_rows(const Weights& weights, const Rows& values,
                                                     const float* rescale, float* sums, int stride,
                                                     int first, int last, Ahead& shared) {
  // Copies, which no store of a sum can alias.
  constexpr bool kWide = kWidth == 0 && std::is_same_v<Ahead, NoPrefetch> && Values<T>::kKeys == 1;
  const Accumulation<kWide> job{.weights = weights.at,
                                .width = kWidth > 0 ? kWidth : weights.width,
                                .values = values.at,
                                .first = kWide ? values.at[0] : nullptr,
                                .step = kWide ? values.at[1] - values.at[0] : 0,
                                .offset = values.offset,
                                .keys = values.count,
                                .channels = values.channels,
                                .units = weights.units,
                                .carry = weights.carry,
                                .rescale = rescale,
                                .sums = sums,
                                .stride = stride,
                                .first_row = kWidth > 0 ? 0 : first,
                                .last_row = kWidth > 0 ? kRows : last};
  LocalAhead<Ahead, T, kRows> ahead{shared};
  accumulate_strips<T, kRows, strip_vectors<T>(kRows)>(job, 0, ahead);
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
template <class T>
void accumulate_wide(const Weights& weights, const Rows& values, const float* rescale, float* sums,
                     int stride, Prefetcher& /*ahead*/) {
  NoPrefetch none;
  const int rest = weights.rows % kValueRows;
  const int whole = weights.rows - rest;
  if (whole > 0)
    accumulate_rows<T, kValueRows, 0>(weights, values, rescale, sums, stride, 0, whole, none);
  if (rest == 0) return;
  with_constant<kValueRows - 1>(rest, [&](auto rows) {
    accumulate_rows<T, decltype(rows)::value, 0>(weights, values, rescale, sums, stride, whole,
                                                 weights.rows, none);
  });
}

#ifdef OCTAVO_PAIRED_KEYS
/// Rounds the weights to bfloat16 and pairs those of neighbouring keys, for a kernel that takes
/// BFloat16Pair. An odd key is paired with 0.
template <auto kAccumulate>
[[gnu::flatten]] void accumulate_paired(const Weights& weights, const Rows& values,
                                        const float* rescale, float* sums, int stride,
                                        Prefetcher& ahead) {
  alignas(kCacheLine) float pairs[kTileKeys / 2 * kMaxPanelRows];
  const int width = weights.width;
  const int count = values.count * width;
  const float* from = weights.at;
  // Of two vectors that are rounded together, the second is this far behind the first.
  const int apart = width < kLanes ? kLanes : width;
  const int distance = width < kLanes ? width : kLanes;
  for (int lane = 0; lane < weights.rows; lane += kLanes) {
    int i = 0;
    for (; i + (2 * apart) <= count; i += 2 * apart) {
      store(round_to_pairs(load(from + i + lane), load(from + i + apart + lane), distance),
            pairs + (i / 2) + lane);
    }
    if (i == count) continue;
    const Vec second =
        i + apart < count ? load_first(from + i + apart, count - i - apart) : splat(0);
    store(round_to_pairs(load_up_to(from + i + lane, count - i), second, distance),
          pairs + (i / 2) + lane);
  }
  kAccumulate({.at = pairs, .width = width, .rows = weights.rows, .carry = weights.carry}, values,
              rescale, sums, stride, ahead);
}
#endif

}  // namespace octavo::cpu::OCTAVO_TARGET
