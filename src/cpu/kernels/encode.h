// Writes keys and values in a cache's format.
#pragma once

#include <cstdint>

#include "cpu/kernels/rows.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

// Free of branches, so that the compiler vectorizes the loop round it.
inline Float8 to_float8(float x) {
  constexpr std::int32_t kLargest = 0x43e00000;         // 448
  constexpr std::int32_t kSmallestNormal = 0x3c800000;  // 2^-6
  constexpr std::int32_t kInfinity = 0x7f800000;
  // The last bit of a float near this is worth as much as a subnormal's: 2^-9.
  constexpr float kRounder = 0x1p14F;
  const auto bits = __builtin_bit_cast(std::int32_t, x);
  const std::int32_t magnitude = bits & 0x7fffffff;
  const std::int32_t held = magnitude < kLargest ? magnitude : kLargest;
  const std::int32_t normal = (held - ((127 - 7) << 23) + ((held >> 20) & 1) + 0x7ffff) >> 20;
  const auto subnormal =
      __builtin_bit_cast(std::int32_t, __builtin_bit_cast(float, held) + kRounder);
  const std::int32_t is_small = -static_cast<std::int32_t>(held < kSmallestNormal);
  const std::int32_t is_nan = -static_cast<std::int32_t>(magnitude > kInfinity);
  const std::int32_t code = (subnormal & is_small) | (normal & ~is_small) | is_nan;
  return {static_cast<std::uint8_t>((code & 0x7f) | ((bits >> 24) & 0x80))};
}

template <class T, class Stored>
void encode(const std::byte* from, float scale, std::byte* to, int count, int /*latent*/) {
  if constexpr (std::is_same_v<T, Stored>) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    float row[kMaxHeadDim];
    transform(reinterpret_cast<const T*>(from), row, count,
              [&](Vec v) { return v / splat(scale); });
    for (int i = 0; i < count; ++i) to[i] = std::byte{to_float8(row[i]).bits};
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
