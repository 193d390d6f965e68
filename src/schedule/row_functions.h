// The variants of the row-wise operations. Kernels include this header, so it holds no code.
#pragma once

#include <cstdint>

namespace octavo {

enum class Nonlinearity : std::int32_t { kSilu, kGelu, kGeluTanh, kSigmoid, kSoftplus, kTanh };

/// How an RMSNorm applies its weight. Each rounds where transformers does.
enum class NormWeight : std::int32_t {
  kFactor,      ///< Llama's: `round(normalized) * weight`.
  kUnitOffset,  ///< Gemma's: `normalized * (1 + weight)`.
};

}  // namespace octavo
