// The element types that caches store, as bare bits. The vector layer converts them.
#pragma once

#include <cstdint>

namespace octavo::cpu {

struct BFloat16 {
  std::uint16_t bits;
};

struct Float16 {
  std::uint16_t bits;
};

/// Two neighbouring channels, which a bf16 dot-product instruction takes as one lane.
struct BFloat16Pair {
  BFloat16 low;
  BFloat16 high;
};

}  // namespace octavo::cpu
