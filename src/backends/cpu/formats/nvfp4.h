#pragma once

#include <cstdint>

#include "backends/cpu/kernels/rows.h"
#include "formats/fp8_e4m3.h"
#include "formats/nvfp4.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

struct Nvfp4 : formats::Nvfp4 {
  using Exact = BFloat16;

  // e2m1 has no NaN, so a group keeps one in its scale.
  template <class T>
  static void write(const std::byte* from, float scale, std::byte* to, int count, int /*latent*/) {
    float row[kMaxHeadDim];
    widen<T>(from, row, count);
    for (int group = 0; group < count / kGroup; ++group) {
      const float* values = row + (group * kGroup);
      const Float8 stored{
          formats::Fp8E4M3::code_of(largest_magnitude(values, kGroup) / (kLargest * scale))};
      const float step = load_first(&stored, 1)[0] * Float8::kGain * scale;
      int codes[kGroup] = {};
      for (int i = 0; step > 0 && i < kGroup; ++i) codes[i] = code_of(values[i] / step);
      for (int i = 0; i < kGroup; i += 2)
        to[((group * kGroup) + i) / 2] = static_cast<std::byte>(codes[i] | (codes[i + 1] << 4));
      to[(count / 2) + group] = std::byte{stored.bits};
    }
  }

  template <class To>
  [[gnu::flatten]] static void read(const Rows& rows, float* staged, int stride) {
    const int channels = rows.channels;
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      if constexpr (std::is_same_v<To, BFloat16>) {
        decode(row_of<Nibbles>(rows, key), reinterpret_cast<BFloat16*>(staged), channels);
      } else {
        BFloat16 row[kMaxHeadDim];
        decode(row_of<Nibbles>(rows, key), row, channels);
        convert(row, staged, channels);
      }
    }
  }

 private:
  // It may write a group past the row's end, where that is no multiple of two groups.
  static void decode(const Nibbles* row, BFloat16* to, int channels) {
    // For each scale. Its product with a code has six bits, and so is exact.
    struct Tables {
      NibbleTable at[256];
    };
    static constexpr Tables kTables = [] {
      Tables tables{};
      for (int i = 0; i < 256 * 16; ++i) {
        const float scale = formats::Fp8E4M3::value_of(i / 16);
        const bool is_nan = (i / 16 & 0x7f) == 0x7f;
        const float size = is_nan ? scale : scale * kMagnitudes[i % 8];
        const std::uint32_t bits =
            (__builtin_bit_cast(std::uint32_t, size) >> 16) ^ ((i & 8) << 12);
        tables.at[i / 16].set(i % 16, {static_cast<std::uint16_t>(bits)});
      }
      return tables;
    }();
    const Nibbles* const end = row + (channels / 2);
    const Nibbles* scales = end;
    for (; row + kGroup <= end; row += kGroup, scales += 2, to += 2 * kGroup)
      NibbleTable::look_up(row, kTables.at[scales[0].bits], kTables.at[scales[1].bits], to);
    if (row == end) return;
    Nibbles last[kGroup] = {};
    std::memcpy(last, row, kGroup / 2);
    NibbleTable::look_up(last, kTables.at[scales[0].bits], kTables.at[0], to);
  }
};

}  // namespace octavo::cpu::OCTAVO_TARGET
