#pragma once

#include "backends/cpu/kernels/rows.h"
#include "formats/fp8_e4m3.h"
#include "octavo/limits.h"

namespace octavo::cpu::OCTAVO_TARGET {

struct Fp8E4M3 : formats::Fp8E4M3 {
  template <class T>
  static void write(const std::byte* from, float scale, std::byte* to, int count, int /*latent*/) {
    float row[kMaxHeadDim];
    transform(reinterpret_cast<const T*>(from), row, count,
              [&](Vec v) { return v / splat(scale); });
    for (int i = 0; i < count; ++i) to[i] = std::byte{code_of(row[i])};
  }

  /// `to[i] = map(codes[i] / Float8::kGain)`.
  template <class To, class Map>
  static void decode(const Float8* codes, To* to, int count, const Map& map) {
    int i = 0;
    for (Vec two[2]; i + (2 * kLanes) <= count; i += 2 * kLanes) {
      load_two(codes + i, two);
      unroll<2>([&](int v) { two[v] = map(two[v]); });
      store_two(two, to + i);
    }
    transform(codes + i, to + i, count - i, map);
  }

  /// As floats over Float8::kGain.
  [[gnu::flatten]] static void read(const Rows& rows, float* staged, int stride) {
    const int count = rows.channels;
    for (int key = 0; key < rows.count; ++key, staged += stride)
      decode(row_of<Float8>(rows, key), staged, count, [](Vec v) { return v; });
  }

#ifdef OCTAVO_PAIRED_KEYS
  /// As bfloat16, with no gain.
  [[gnu::flatten]] static void read_bfloat16(const Rows& rows, float* staged, int stride) {
    constexpr int kCodes = sizeof(Vec);
    const int count = rows.channels;
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      const auto* codes = row_of<Float8>(rows, key);
      int i = 0;
      for (Vec two[2]; i + kCodes <= count; i += kCodes) {
        to_bfloat16(load(reinterpret_cast<const float*>(codes + i)), two);
        to_channel_order(BFloat16{}, two);
        store_two(two, staged + (i / 2));
      }
      decode(codes + i, reinterpret_cast<BFloat16*>(staged) + i, count - i,
             [](Vec v) { return v * splat(Float8::kGain); });
    }
  }
#endif
};

}  // namespace octavo::cpu::OCTAVO_TARGET
