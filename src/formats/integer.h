// The integer formats. A row is rotated, which spreads its outliers over many channels, and is then
// stored as codes and one float32 scale.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/portable.h"
#include "octavo/kv_format.h"

namespace octavo::formats {

/// A row `x` is stored as `H S x / block`, and is `S H` times what is stored. S flips the signs of
/// some channels, and H is Sylvester's Hadamard matrix of ones and minus ones, on each block.
struct Rotation {
  static constexpr int kLargestBlock = 128;

  /// The largest power of two that divides the row, up to kLargestBlock.
  [[gnu::always_inline]] OCTAVO_PORTABLE static constexpr int block(int channels) {
    const int capped = channels | kLargestBlock;
    return capped & -capped;
  }

  /// The Rudin-Shapiro sequence. H alone would turn a constant row into a single outlier; after
  /// these signs, it spreads that row evenly too.
  [[gnu::always_inline]] OCTAVO_PORTABLE static constexpr float sign(int channel) {
    int pairs = channel & (channel >> 1);
    pairs ^= pairs >> 8;
    pairs ^= pairs >> 4;
    pairs ^= pairs >> 2;
    pairs ^= pairs >> 1;
    return (pairs & 1) != 0 ? -1.0F : 1.0F;
  }
};

/// Two's complement codes of 8 or 4 bits.
template <int kBits>
struct IntegerCodes {
  static constexpr float kHighest = (1 << (kBits - 1)) - 1;
  static constexpr float kLowest = -kHighest - 1;

  /// The scale of a rotated row with this largest magnitude, which is NaN if the row has one.
  /// Four bits have no code to spare, so there the extreme channel gets the lowest code, and the
  /// scale is negative unless some channel is `-largest`.
  [[gnu::always_inline]] OCTAVO_PORTABLE static float scale_for(float largest, bool is_negative) {
    if (!(largest <= 0x1.fffffep127F)) return __builtin_nanf("");
    if (kBits == 8) return largest / kHighest;
    return largest / (is_negative ? -kLowest : kLowest);
  }

  /// The code, in the low kBits. With a scale of 0 or NaN, it is 0.
  [[gnu::always_inline]] OCTAVO_PORTABLE static std::uint32_t code_of(float x, float scale) {
    // Floats near this one are 1 apart, so adding it rounds, and leaves the code in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    float steps = x / scale;
    steps = steps > kHighest ? kHighest : steps;
    steps = (steps < kLowest ? kLowest : steps) + kRounder;
    std::uint32_t bits = 0;
    std::memcpy(&bits, &steps, sizeof bits);
    return bits & (scale > 0 || scale < 0 ? (1U << kBits) - 1 : 0);
  }
};

}  // namespace octavo::formats
