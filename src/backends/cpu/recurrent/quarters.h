// The kernels take a row from each quarter of a state at once. Memory is then read in four streams,
// each in address order, which processors prefetch by themselves; neighbouring rows they do not.
#pragma once

#include "backends/cpu/kernels/loops.h"
#include "backends/cpu/recurrent_kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {

inline constexpr int kQuarters = 4;

/// Hides where an address or an offset came from. A compiler would otherwise derive a loop's
/// addresses from each other, which takes more instructions, and more registers than x86 has.
template <class T>
[[gnu::always_inline]] inline T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

/// The same row of each quarter.
struct Quarters {
  Quarters(Matrix state, std::ptrdiff_t row, std::ptrdiff_t quarter) {
    unroll<kQuarters>([&](int i) { at[i] = state.at + ((row + (i * quarter)) * state.stride); });
  }
  float* operator[](int i) const { return at[i]; }

  float* at[kQuarters];
};

/// How many of a block's tokens are stepped in strips. A state that comes from memory or goes there
/// is stepped by quarters instead, which can only be so for the last token.
inline int tokens_in_strips(const ScanBlock& block) {
  return block.count > 1 && block.end.at == block.start.at ? block.count : block.count - 1;
}

/// The numbers that belong to those rows, each in all lanes.
struct Splats {
  Splats(const float* first, std::ptrdiff_t quarter) {
    unroll<kQuarters>([&](int i) { at[i] = splat(first[i * quarter]); });
  }
  Vec operator[](int i) const { return at[i]; }

  Vec at[kQuarters];
};

}  // namespace octavo::cpu::OCTAVO_TARGET
