// FP8 e4m3: each channel is one byte. The packed formats store their scales or codes in it too.
#pragma once

#include <cstdint>

#include "octavo/kv_format.h"

namespace octavo::formats {

// A format's functions are always inlined, because the CPU compiles them once for each instruction
// set: the linker could give an out-of-line copy to a processor that cannot run it.
struct Fp8E4M3 {
  static constexpr KvFormat kId = KvFormat::kFp8E4M3;
  static constexpr float kLargest = 448;

  /// For tables.
  [[gnu::always_inline]] static constexpr float value_of(int code) {
    if ((code & 0x7f) == 0x7f) return __builtin_nanf("");
    const int exponent = (code >> 3) & 15;
    const int steps = exponent == 0 ? code & 7 : (8 + (code & 7)) << (exponent - 1);
    return static_cast<float>(steps) * ((code & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
  }

  /// Free of branches, so that the compiler vectorizes the caller's loop.
  [[gnu::always_inline]] static std::uint8_t code_of(float x) {
    constexpr auto kLargestBits = __builtin_bit_cast(std::int32_t, kLargest);
    constexpr std::int32_t kSmallestNormal = 0x3c800000;  // 2^-6
    constexpr std::int32_t kInfinity = 0x7f800000;
    // Floats near 2^14 are 2^-9 apart, as e4m3's subnormals are, so adding 2^14 rounds to them.
    constexpr float kRounder = 0x1p14F;
    const auto bits = __builtin_bit_cast(std::int32_t, x);
    const std::int32_t magnitude = bits & 0x7fffffff;
    const std::int32_t held = magnitude < kLargestBits ? magnitude : kLargestBits;
    const std::int32_t normal = (held - ((127 - 7) << 23) + ((held >> 20) & 1) + 0x7ffff) >> 20;
    const auto subnormal =
        __builtin_bit_cast(std::int32_t, __builtin_bit_cast(float, held) + kRounder);
    const std::int32_t is_small = -static_cast<std::int32_t>(held < kSmallestNormal);
    const std::int32_t is_nan = -static_cast<std::int32_t>(magnitude > kInfinity);
    const std::int32_t code = (subnormal & is_small) | (normal & ~is_small) | is_nan;
    return static_cast<std::uint8_t>((code & 0x7f) | ((bits >> 24) & 0x80));
  }
};

}  // namespace octavo::formats
