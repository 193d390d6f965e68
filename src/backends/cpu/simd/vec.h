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
//   to_bfloat16(codes, to)           a vector of FP8 as two of bfloat16, with no gain. The two take
//                                    four lanes each in turn, as with load_two of bfloat16
//   load_two_paired for Float8, likewise with no gain
// Where multiplying 16-bit integers is faster than two FMAs, it defines OCTAVO_INTEGER_DOT, and:
//   load(const Pair<Int8>*)          2 * kLanes codes, as 16-bit integers
//   load_two_paired(low, high, to, count)   for Int8 and Nibbles; it reads `count` channels
//   dot_integers(a, b, c)            c plus both products of each lane's halves, all as integers
// Where it can look up 4-bit codes in registers, it defines OCTAVO_NIBBLE_TABLE and NibbleTable.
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

inline Vec load(const Int16Pair* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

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

/// Stores two vectors that are in the channels' own order.
template <class T>
void store_two(const Vec* from, T* to) {
  store(from[0], to);
  store(from[1], to + kLanes);
}

/// The order of load_two: the two vectors take this many channels each in turn.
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

#ifndef OCTAVO_NIBBLE_TABLE
/// What each of the 16 codes of a nibble stands for.
struct NibbleTable {
  constexpr void set(int code, BFloat16 value) { values[code] = value; }

  /// Decodes 32 channels, 16 with each table.
  static void look_up(const Nibbles* from, const NibbleTable& first, const NibbleTable& second,
                      BFloat16* to) {
    for (int i = 0; i < 16; ++i, to += 2) {
      const NibbleTable& table = i < 8 ? first : second;
      to[0] = table.values[from[i].bits & 15];
      to[1] = table.values[from[i].bits >> 4];
    }
  }

  BFloat16 values[16];
};
#endif

}  // namespace octavo::cpu::OCTAVO_TARGET
