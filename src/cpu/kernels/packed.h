// The packed cache formats of kv_format.h: how a row is written, and how a tile is staged.
#pragma once

#include <cstdint>

#include "cpu/kernels/encode.h"
#include "octavo/kv_format.h"

namespace octavo::cpu::OCTAVO_TARGET {

using octavo::detail::kFp8DsMlaGroup;
using octavo::detail::kNvfp4Group;

/// The largest magnitude, or NaN if there is one: as integers, NaN's bits are the largest.
inline float largest_magnitude(const float* values, int count) {
  std::int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    const std::int32_t bits = __builtin_bit_cast(std::int32_t, values[i]) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return __builtin_bit_cast(float, largest);
}

inline float from_float8(Float8 x) {
  float value = 0;
  store_first(load_first(&x, 1) * splat(Float8::kGain), &value, 1);
  return value;
}

struct Nvfp4 {
  static constexpr float kLargest = 6;

  // The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even code.
  static int code_of(float x) {
    const float size = __builtin_fabsf(x);
    return int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} +
           int{size > 2.5F} + int{size >= 3.5F} + int{size > 5} +
           static_cast<int>(__builtin_bit_cast(std::uint32_t, x) >> 31 << 3);
  }

  // e2m1 has no NaN, so a group keeps one in its scale.
  template <class T>
  static void encode(const std::byte* from, float scale, std::byte* to, int count, int /*latent*/) {
    float row[kMaxHeadDim];
    widen<T>(from, row, count);
    for (int group = 0; group < count / kNvfp4Group; ++group) {
      const float* values = row + (group * kNvfp4Group);
      const Float8 stored = to_float8(largest_magnitude(values, kNvfp4Group) / (kLargest * scale));
      const float step = from_float8(stored) * scale;
      int codes[kNvfp4Group] = {};
      for (int i = 0; step > 0 && i < kNvfp4Group; ++i) codes[i] = code_of(values[i] / step);
      for (int i = 0; i < kNvfp4Group; i += 2)
        to[((group * kNvfp4Group) + i) / 2] =
            static_cast<std::byte>(codes[i] | (codes[i + 1] << 4));
      to[(count / 2) + group] = std::byte{stored.bits};
    }
  }

  // A code's three fields, moved to their places in a half, are its value over 2^14.
  static void to_halves(const std::uint8_t* group, Float16* halves) {
    using Words [[gnu::vector_size(2 * kNvfp4Group)]] = std::uint32_t;
    using Shorts [[gnu::vector_size(2 * kNvfp4Group)]] = std::int16_t;
    const Words pairs{group[0], group[1], group[2], group[3],
                      group[4], group[5], group[6], group[7]};
    const auto codes = reinterpret_cast<Shorts>((pairs << 12) | (pairs << 24));
    const Shorts bits = (codes >> 3) & static_cast<std::int16_t>(0x8e00);
    std::memcpy(halves, &bits, sizeof bits);
  }

  [[gnu::flatten]] static void stage(const Rows& rows, float* staged, int stride) {
    constexpr float kGain = 0x1p14F * Float8::kGain;
    const int channels = rows.channels;
    const int groups = channels / kNvfp4Group;
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      const auto* bytes = row_of<std::uint8_t>(rows, key);
      float scales[kMaxHeadDim / kNvfp4Group];
      transform(reinterpret_cast<const Float8*>(bytes + (channels / 2)), scales, groups,
                [](Vec v) { return v * splat(kGain); });
      Float16 halves[kMaxHeadDim];
      for (int first = 0; first < channels; first += kNvfp4Group)
        to_halves(bytes + (first / 2), halves + first);
      for (std::ptrdiff_t group = 0; group < groups; ++group) {
        const Vec scale = splat(scales[group]);
        unroll<kNvfp4Group / kLanes>([&](int v) {
          const std::ptrdiff_t channel = (group * kNvfp4Group) + (v * kLanes);
          store(load(halves + channel) * scale, staged + channel);
        });
      }
    }
  }
};

struct Fp8DsMla {
  static constexpr float kLargest = 448;

  static int group_size(int latent, int first) {
    return latent - first < kFp8DsMlaGroup ? latent - first : kFp8DsMlaGroup;
  }

  // FlashMLA's choice: a power of two, which its readers for every GPU take exactly. An infinite
  // latent gets an infinite scale, and so reads as NaN.
  static float scale_for(float largest) {
    constexpr float kSmallest = 1e-4F;
    constexpr std::uint32_t kMantissa = 0x7fffff;
    const float wanted = largest / kLargest;
    if (__builtin_isnan(wanted)) return wanted;
    const auto bits = __builtin_bit_cast(std::uint32_t, wanted < kSmallest ? kSmallest : wanted);
    return __builtin_bit_cast(float, (bits + kMantissa) & ~kMantissa);
  }

  template <class T>
  static void encode(const std::byte* from, float /*scale*/, std::byte* to, int count, int latent) {
    const auto* values = reinterpret_cast<const T*>(from);
    std::byte* tail = to + latent;
    for (int first = 0; first < latent; first += kFp8DsMlaGroup, tail += sizeof(float)) {
      const int size = group_size(latent, first);
      float group[kFp8DsMlaGroup];
      transform(values + first, group, size, [](Vec v) { return v; });
      const float scale = scale_for(largest_magnitude(group, size));
      for (int i = 0; i < size; ++i) to[first + i] = std::byte{to_float8(group[i] / scale).bits};
      std::memcpy(tail, &scale, sizeof scale);
    }
    transform(values + latent, reinterpret_cast<BFloat16*>(tail), count - latent,
              [](Vec v) { return v; });
  }

  [[gnu::flatten]] static void stage(const Rows& rows, float* staged, int stride) {
    const int latent = rows.latent;
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      const auto* codes = row_of<Float8>(rows, key);
      const std::byte* tail = row_of<std::byte>(rows, key) + latent;
      for (int first = 0; first < latent; first += kFp8DsMlaGroup, tail += sizeof(float)) {
        float scale = 0;
        std::memcpy(&scale, tail, sizeof scale);
        const auto scaled = [&](Vec v) { return v * splat(Float8::kGain) * splat(scale); };
        const int end = first + group_size(latent, first);
        int i = first;
        for (Vec two[2]; i + (2 * kLanes) <= end; i += 2 * kLanes) {
          load_two(codes + i, two);
          unroll<2>([&](int v) { store(scaled(two[v]), staged + i + (v * kLanes)); });
        }
        transform(codes + i, staged + i, end - i, scaled);
      }
      widen<BFloat16>(tail, staged + latent, rows.channels - latent);
    }
  }
};

}  // namespace octavo::cpu::OCTAVO_TARGET
