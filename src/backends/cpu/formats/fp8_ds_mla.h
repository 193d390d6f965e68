#pragma once

#include <cstdint>

#include "backends/cpu/formats/fp8_e4m3.h"
#include "formats/fp8_ds_mla.h"

namespace octavo::cpu::OCTAVO_TARGET {

struct Fp8DsMla : formats::Fp8DsMla {
  using Exact = float;

  static int group_size(int latent, int first) {
    return latent - first < kGroup ? latent - first : kGroup;
  }

  template <class T>
  static void write(const std::byte* from, float /*scale*/, std::byte* to, int count, int latent) {
    const auto* values = reinterpret_cast<const T*>(from);
    std::byte* tail = to + latent;
    for (int first = 0; first < latent; first += kGroup, tail += sizeof(float)) {
      const int size = group_size(latent, first);
      float group[kGroup];
      convert(values + first, group, size);
      const float scale = scale_for(largest_magnitude(group, size));
      for (int i = 0; i < size; ++i)
        to[first + i] = std::byte{formats::Fp8E4M3::code_of(group[i] / scale)};
      std::memcpy(tail, &scale, sizeof scale);
    }
    transform(values + latent, reinterpret_cast<BFloat16*>(tail), count - latent,
              [](Vec v) { return v; });
  }

  template <class To>
  [[gnu::flatten]] static void read(const Rows& rows, float* staged, int stride) {
    const int latent = rows.latent;
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      auto* const to = reinterpret_cast<To*>(staged);
      const auto* codes = row_of<Float8>(rows, key);
      const std::byte* tail = row_of<std::byte>(rows, key) + latent;
      for (int first = 0; first < latent; first += kGroup, tail += sizeof(float)) {
        float scale = 0;
        std::memcpy(&scale, tail, sizeof scale);
        Fp8E4M3::decode(codes + first, to + first, group_size(latent, first),
                        [&](Vec v) { return v * splat(Float8::kGain) * splat(scale); });
      }
      convert(reinterpret_cast<const BFloat16*>(tail), to + latent, rows.channels - latent);
    }
  }
};

}  // namespace octavo::cpu::OCTAVO_TARGET
