// How a cache stores keys and values.
#pragma once

#include <cstdint>
#include <variant>

#include "octavo/tensor.h"

namespace octavo {

enum class KvFormat : std::int32_t {
  /// As they come, in the dtype of the queries.
  kPlain,
  /// `x / scale` as FP8 e4m3, rounded to nearest even and saturated at 448. NaN stays NaN.
  kFp8E4M3,
  /// For attention, in bytes: a row's e2m1 codes, two to a byte with the even channel in the low
  /// nibble, and then an e4m3 for each 16 channels. `x = code * e4m3 * scale`.
  kNvfp4,
  /// For MLA, in bytes: the latent as e4m3, a float32 that multiplies each 128 of its channels,
  /// and the rope as bfloat16. With 512 + 64 channels, that is FlashMLA's 656 bytes.
  kFp8DsMla,
};

/// One positive number, or [kv_heads] of them in float32.
using Scale = std::variant<float, View>;

/// A true key or value is the stored one times its scale. A plain cache has none but 1.
struct KvScales {
  Scale k = 1.0F;
  Scale v = 1.0F;
};

namespace detail {

inline constexpr int kNvfp4Group = 16;
inline constexpr int kFp8DsMlaGroup = 128;

/// Whether a cache is an array of bytes, and a row more than its channels one by one.
constexpr bool is_packed(KvFormat format) {
  return format == KvFormat::kNvfp4 || format == KvFormat::kFp8DsMla;
}

/// The dtype of a cache that holds values of `dtype`.
constexpr DType stored_dtype(KvFormat format, DType dtype) {
  if (is_packed(format)) return DType::kUInt8;
  return format == KvFormat::kFp8E4M3 ? DType::kFloat8E4M3 : dtype;
}

/// The last size of a cache whose rows have this many channels, the first `latent` of them MLA's.
constexpr std::int64_t stored_size(KvFormat format, std::int64_t channels,
                                   std::int64_t latent = 0) {
  if (format == KvFormat::kNvfp4) return (channels / 2) + (channels / kNvfp4Group);
  if (format != KvFormat::kFp8DsMla) return channels;
  return latent + (4 * ((latent + kFp8DsMlaGroup - 1) / kFp8DsMlaGroup)) +
         (2 * (channels - latent));
}

/// The channels of a row of NVFP4 that has this many bytes, rounded down to whole groups.
constexpr std::int64_t nvfp4_channels(std::int64_t bytes) {
  return bytes / stored_size(KvFormat::kNvfp4, kNvfp4Group) * kNvfp4Group;
}

}  // namespace detail
}  // namespace octavo
