// FlashMLA's records for DeepSeek V4 and V4.1: e4m3 codes with an e8m0 scale for each group of
// them. A page has all of its rows' data, and then all of their scales.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/fp8_ds_mla.h"

namespace octavo::formats {

/// The first `coded` channels are e4m3, in groups of `group`. The others are bfloat16.
struct V4Layout {
  static constexpr int kChannels = 512;

  int coded;
  int group;
};

[[gnu::always_inline]] OCTAVO_PORTABLE constexpr V4Layout v4_layout(KvFormat id) {
  return id == KvFormat::kFp8DsV4Mla ? V4Layout{.coded = 448, .group = 64}
                                     : V4Layout{.coded = V4Layout::kChannels, .group = 32};
}

/// A float's exponent field. A scale from Fp8DsMla::scale_for is a power of two, or not finite.
struct E8M0 {
  static constexpr int kShift = 23;
  static constexpr std::uint32_t kNan = 0xff;

  [[gnu::always_inline]] OCTAVO_PORTABLE static std::uint8_t code_of(float scale) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &scale, sizeof bits);
    return static_cast<std::uint8_t>(bits >> kShift);
  }

  /// Code 0, which no writer gives, reads as 0.
  [[gnu::always_inline]] OCTAVO_PORTABLE static float value_of(std::uint32_t code) {
    const std::uint32_t bits = code == kNan ? 0x7fc00000 : code << kShift;
    float scale = 0;
    std::memcpy(&scale, &bits, sizeof scale);
    return scale;
  }
};

}  // namespace octavo::formats
