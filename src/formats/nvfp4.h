// NVFP4: a row's 4-bit codes, and then an e4m3 scale for each group of channels.
#pragma once

#include <cstdint>

#include "octavo/kv_format.h"

namespace octavo::formats {

struct Nvfp4 {
  static constexpr KvFormat kId = KvFormat::kNvfp4;
  static constexpr int kGroup = detail::format_of(kId).channel_step;
  static constexpr float kLargest = 6;

  /// By the low three bits of a code.
  static constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, kLargest};

  /// A tie goes to the even code.
  [[gnu::always_inline]] static int code_of(float x) {
    const float size = __builtin_fabsf(x);
    return int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} +
           int{size > 2.5F} + int{size >= 3.5F} + int{size > 5} +
           static_cast<int>(__builtin_bit_cast(std::uint32_t, x) >> 31 << 3);
  }
};

}  // namespace octavo::formats
