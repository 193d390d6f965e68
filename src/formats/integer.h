// The integer formats. A row is rotated, which spreads its outliers over many channels, and is then
// stored as codes and one float32 scale.
#pragma once

#include <cstdint>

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
  ///
  /// Four bits have no code to spare. So the scale is negative unless some channel is `-largest`,
  /// which puts the extreme channel near the lowest code, and it is the best of a few.
  /// `total_error(scale)` sums error_of over the row.
  template <class TotalError>
  [[gnu::always_inline]] OCTAVO_PORTABLE static float scale_for(float largest, bool is_negative,
                                                                const TotalError& total_error) {
    if (!(largest <= 0x1.fffffep127F)) return __builtin_nanf("");
    if (kBits == 8) return largest / kHighest;
    float best = 0;
    float least = 0;
    for (int trial = 0; trial < 5; ++trial) {
      const float steps = kHighest + (0.5F * static_cast<float>(trial));
      const float scale = largest / (is_negative ? steps : -steps);
      const float error = static_cast<float>(total_error(scale)) / (steps * steps);
      if (trial > 0 && error >= least) continue;
      best = scale;
      least = error;
    }
    return best;
  }

  /// The code, in the low kBits. With a scale of 0 or NaN, it is 0.
  [[gnu::always_inline]] OCTAVO_PORTABLE static std::uint32_t code_of(float x, float scale) {
    return nearest(x / scale, kLowest, kHighest) & mask_for(scale) & ((1U << kBits) - 1);
  }

  /// The square of what the code is off by, in 256ths of the scale. It is an integer, so that every
  /// back end gets the same sum.
  [[gnu::always_inline]] OCTAVO_PORTABLE static std::int32_t error_of(float x, float scale) {
    const float steps = x / scale;
    const std::int32_t error =
        (nearest(256 * steps, -256 * 10, 256 * 10) - (256 * nearest(steps, kLowest, kHighest))) &
        mask_for(scale);
    return error * error;
  }

 private:
  [[gnu::always_inline]] OCTAVO_PORTABLE static std::int32_t mask_for(float scale) {
    return scale > 0 || scale < 0 ? -1 : 0;
  }

  // The nearest integer from `low` to `high`; for NaN, `low`.
  [[gnu::always_inline]] OCTAVO_PORTABLE static std::int32_t nearest(float x, float low,
                                                                     float high) {
    // Floats near this one are 1 apart, so adding it rounds.
    constexpr float kRounder = 0x1.8p23F;
    x = x > low ? x : low;
    x = x < high ? x : high;
    return static_cast<std::int32_t>((x + kRounder) - kRounder);
  }
};

}  // namespace octavo::formats
