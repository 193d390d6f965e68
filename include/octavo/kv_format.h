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
};

/// The dtype of a cache that holds values of `dtype`.
constexpr DType stored_dtype(KvFormat format, DType dtype) {
  return format == KvFormat::kFp8E4M3 ? DType::kFloat8E4M3 : dtype;
}

/// One positive number, or [kv_heads] of them in float32.
using Scale = std::variant<float, View>;

/// A true key or value is the stored one times its scale. A plain cache has none but 1.
struct KvScales {
  Scale k = 1.0F;
  Scale v = 1.0F;
};

}  // namespace octavo
