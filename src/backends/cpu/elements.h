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

/// FP8 e4m3. It widens through the bits of a half, whose exponent has a bias larger by 8, so a load
/// gives the value over kGain. The driver folds that into the scales.
struct Float8 {
  static constexpr float kGain = 256;
  std::uint8_t bits;
};

struct Int8 {
  std::int8_t code;
};

/// Two neighbouring channels of four bits each, the even one in the low nibble.
struct Nibbles {
  std::uint8_t bits;
};

/// Two numbers that a dot-product instruction takes as one lane: neighbouring channels in QK, and
/// the same channel of two keys in PV. Narrower ones are first widened to 16 bits.
template <class T>
struct Pair {
  T low;
  T high;
};

using BFloat16Pair = Pair<BFloat16>;
using Int16Pair = Pair<std::int16_t>;

}  // namespace octavo::cpu
