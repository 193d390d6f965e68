// How a cache stores keys and values.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "octavo/tensor.h"

namespace octavo {

enum class KvFormat : std::int32_t {
  /// Unquantized, in the dtype of the queries.
  kPlain,
  /// `x / scale` as FP8 e4m3, rounded to nearest even and saturated at 448. NaN stays NaN.
  kFp8E4M3,
  /// For attention, in bytes: a row's e2m1 codes, two to a byte with the even channel in the low
  /// nibble, and then an e4m3 for each 16 channels. `x = code * e4m3 * scale`.
  kNvfp4,
  /// For MLA, in bytes: the latent as e4m3, a float32 that multiplies each 128 of its channels,
  /// and the rope as bfloat16. With 512 + 64 channels, that is FlashMLA's 656 bytes.
  kFp8DsMla,
  /// For attention, in bytes: a row is rotated, and stored as int8 codes and one float32 scale.
  /// docs/formats.md defines the rotation.
  kInt8,
  /// Keys as in kInt8. Values likewise, but with 4-bit codes.
  kK8V4,
  /// For MLA with a head_dim and v_dim of 512, in bytes: DeepSeek V4's 584. A page has each row's
  /// 448 e4m3 and 64 bfloat16, and after those each row's 8 bytes of e8m0 scales, one for 64
  /// channels.
  kFp8DsV4Mla,
  /// Likewise DeepSeek V4.1's 528: 512 e4m3, and 16 scales, one for 32 channels.
  kFp8DsV41Mla,
};

/// One positive number, or [kv_heads] of them in float32.
using Scale = std::variant<float, View>;

/// A true key or value is the stored one times its scale. For a plain cache, both must be 1.
struct KvScales {
  Scale k = 1.0F;
  Scale v = 1.0F;
};

namespace detail {

using RowSize = std::int64_t (*)(std::int64_t channels, std::int64_t latent);

constexpr std::int64_t one_for_each_channel(std::int64_t channels, std::int64_t /*latent*/) {
  return channels;
}

template <int kBits>
constexpr std::int64_t codes_and_scale(std::int64_t channels, std::int64_t /*latent*/) {
  return (channels * kBits / 8) + 4;
}

/// The part of a format that all back ends share; each adds its own writer and reader. It is in a
/// public header because a spec's row sizes are constant expressions.
struct Format {
  std::string_view name;
  /// The dtype of the cache. If empty, the cache has the dtype of the queries.
  std::optional<DType> dtype = std::nullopt;
  bool for_attention = true;
  bool for_mla = false;
  /// Attention's head sizes must be multiples of this.
  std::int64_t channel_step = 8;
  /// The cache's last size, for a key or value of `channels`. For MLA, the first `latent` of those
  /// are the latent.
  RowSize row_size = one_for_each_channel;
  /// The same for values, if they differ from keys.
  std::optional<RowSize> own_v_row_size = std::nullopt;
  /// Whether rows are stored rotated, as integer codes and a scale.
  bool rotated = false;
  /// This many of a row's bytes are scales that lie apart: after the other bytes of all rows of its
  /// page.
  int scale_bytes = 0;

  /// Whether a row is bytes in the format's own layout, rather than one element for each channel.
  [[nodiscard]] constexpr bool packed() const { return dtype == DType::kUInt8; }
  [[nodiscard]] constexpr std::int64_t v_row_size(std::int64_t channels) const {
    return own_v_row_size.value_or(row_size)(channels, 0);
  }
};

/// In the order of KvFormat.
inline constexpr Format kFormats[] = {
    {.name = "plain", .for_mla = true},
    {.name = "fp8_e4m3", .dtype = DType::kFloat8E4M3},
    {.name = "nvfp4",
     .dtype = DType::kUInt8,
     .channel_step = 16,
     .row_size = [](std::int64_t channels,
                    std::int64_t) { return (channels / 2) + (channels / 16); }},
    {.name = "fp8_ds_mla",
     .dtype = DType::kUInt8,
     .for_attention = false,
     .for_mla = true,
     .row_size =
         [](std::int64_t channels, std::int64_t latent) {
           return latent + (4 * ((latent + 127) / 128)) + (2 * (channels - latent));
         }},
    {.name = "int8",
     .dtype = DType::kUInt8,
     .channel_step = 16,
     .row_size = codes_and_scale<8>,
     .rotated = true},
    {.name = "k8v4",
     .dtype = DType::kUInt8,
     .channel_step = 16,
     .row_size = codes_and_scale<8>,
     .own_v_row_size = codes_and_scale<4>,
     .rotated = true},
    {.name = "fp8_ds_v4_mla",
     .dtype = DType::kUInt8,
     .for_attention = false,
     .for_mla = true,
     .row_size = [](std::int64_t, std::int64_t) { return std::int64_t{584}; },
     .scale_bytes = 8},
    {.name = "fp8_ds_v41_mla",
     .dtype = DType::kUInt8,
     .for_attention = false,
     .for_mla = true,
     .row_size = [](std::int64_t, std::int64_t) { return std::int64_t{528}; },
     .scale_bytes = 16},
};

constexpr const Format& format_of(KvFormat id) { return kFormats[static_cast<int>(id)]; }

}  // namespace detail
}  // namespace octavo
