#pragma once

#include <cstdint>
#include <cstring>

#include "backends/cpu/formats/fp8_e4m3.h"
#include "formats/fp8_ds_v4_mla.h"

namespace octavo::cpu::OCTAVO_TARGET {

template <KvFormat kFormat>
struct V4Record {
  static constexpr KvFormat kId = kFormat;
  static constexpr int kCoded = formats::v4_layout(kId).coded;
  static constexpr int kGroup = formats::v4_layout(kId).group;
  static constexpr int kUncoded = formats::V4Layout::kChannels - kCoded;
  static constexpr int kScaleBytes = detail::format_of(kId).scale_bytes;
  using Exact = BFloat16;

  /// Widens the group of a row that starts at channel `first`, and returns its scale.
  template <class T>
  static float widen_group(const std::byte* row, int first, float* group) {
    convert(reinterpret_cast<const T*>(row) + first, group, kGroup);
    return formats::Fp8DsMla::scale_for(largest_magnitude(group, kGroup));
  }

  template <class T>
  static void write(const std::byte* from, float /*scale*/, std::byte* to, int /*count*/,
                    int /*latent*/) {
    for (int first = 0; first < kCoded; first += kGroup) {
      float group[kGroup];
      const float scale = widen_group<T>(from, first, group);
      for (int i = 0; i < kGroup; ++i)
        to[first + i] = std::byte{formats::Fp8E4M3::code_of(group[i] / scale)};
    }
    convert(reinterpret_cast<const T*>(from) + kCoded, reinterpret_cast<BFloat16*>(to + kCoded),
            kUncoded);
  }

  template <class T>
  static void write_scales(const std::byte* from, float /*scale*/, std::byte* to, int /*count*/,
                           int /*latent*/) {
    std::memset(to, 0, kScaleBytes);
    for (int first = 0; first < kCoded; first += kGroup) {
      float group[kGroup];
      to[first / kGroup] = std::byte{formats::E8M0::code_of(widen_group<T>(from, first, group))};
    }
  }

  template <class To>
  [[gnu::flatten]] static void read(const Rows& rows, float* staged, int stride) {
    for (int key = 0; key < rows.count; ++key, staged += stride) {
      auto* const to = reinterpret_cast<To*>(staged);
      const auto* codes = row_of<Float8>(rows, key);
      const auto* scales = reinterpret_cast<const std::uint8_t*>(rows.scales[key]);
      for (int first = 0; first < kCoded; first += kGroup) {
        const Vec scale = splat(formats::E8M0::value_of(scales[first / kGroup]));
        Fp8E4M3::decode(codes + first, to + first, kGroup,
                        [&](Vec v) { return v * splat(Float8::kGain) * scale; });
      }
      convert(reinterpret_cast<const BFloat16*>(codes + kCoded), to + kCoded, kUncoded);
    }
  }
};

using Fp8DsV4Mla = V4Record<KvFormat::kFp8DsV4Mla>;
using Fp8DsV41Mla = V4Record<KvFormat::kFp8DsV41Mla>;

}  // namespace octavo::cpu::OCTAVO_TARGET
