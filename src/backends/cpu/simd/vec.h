// The vector layer of the instruction set being compiled, in the namespace OCTAVO_TARGET.
//
// Each header defines `Vec`, a vector of kLanes floats, and:
//   splat(x), load(const T*), store(Vec, T*)   unaligned, for float, BFloat16 and Float16 in the
//                                              channels' own order; stores round to nearest even
//   load(const Float8*)
//   + - * /, fma(a, b, c), max(a, b)           max is NaN if b is; fma rounds once if kFused
//   to_exponent(v)                             each lane's low bits, shifted into the exponent
//   zero_where_less(v, a, b)                   a < b ? 0 : v
//   swap_lanes<k>(v)                           lane i takes lane i ^ k
//   lane_sums(v)                               lane i is the sum of the lanes of v[i], as a binary
//                                              tree that adds neighbours first
// With 16 lanes it also has:
//   load_quads(from)                           four lanes from each of four addresses
//   splat_quad(from)                           four floats, four times
// It may also overload the templates below, where it has a better way.
// With OCTAVO_BF16_DOT it also has load(const BFloat16Pair*) and dot_pairs(a, b, c).
// Where that is faster than two FMAs, the header defines OCTAVO_PAIRED_KEYS, and:
//   load_two_paired(low, high, to)   load_two, with a channel of both rows in each lane
//   round_to_pairs(a, b, distance)   the lanes of a and then b, rounded to bfloat16: of each
//                                    2 * distance of them, the first half paired with the second
#pragma once

#include <cstring>

#include "backends/cpu/elements.h"

#ifdef OCTAVO_SIMD_AVX512
#include "backends/cpu/simd/avx512.h"
#elif defined(OCTAVO_SIMD_AVX2)
#include "backends/cpu/simd/avx2.h"
#elif defined(OCTAVO_SIMD_NEON)
#include "backends/cpu/simd/neon.h"
#else
#include "backends/cpu/simd/portable.h"
#endif

namespace octavo::cpu::OCTAVO_TARGET {

/// As load, for a kernel that has no register to spare for a constant.
template <class T>
Vec load_in_one_register(const T* from) {
  return load(from);
}

/// Loads two vectors, with the channels in whichever fixed order widens fastest.
template <class T>
void load_two(const T* from, Vec* to) {
  to[0] = load(from);
  to[1] = load(from + kLanes);
}

/// That order: the two vectors take this many channels each in turn.
template <class T>
constexpr int channels_in_turn(T /*type*/) {
  return kLanes;
}

/// Sorts two vectors that are in the order of load_two for type T.
template <class T>
void to_channel_order(T /*type*/, Vec* /*two*/) {}

/// Reads `count` elements only, and gives 0 for the rest.
template <class T>
Vec load_first(const T* from, int count) {
  T buffer[kLanes] = {};
  std::memcpy(buffer, from, count * sizeof(T));
  return load(buffer);
}

template <class T>
void store_first(Vec v, T* to, int count) {
  T buffer[kLanes];
  store(v, buffer);
  std::memcpy(to, buffer, count * sizeof(T));
}

}  // namespace octavo::cpu::OCTAVO_TARGET
