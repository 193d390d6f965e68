// AVX2 with FMA and F16C. vec.h describes the operations.
#pragma once

#include <immintrin.h>

#include "backends/cpu/elements.h"

namespace octavo::cpu::OCTAVO_TARGET {

using Vec = __m256;
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
inline constexpr bool kFused = true;

inline Vec splat(float x) { return _mm256_set1_ps(x); }

inline __m128i load_bits(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

inline Vec load(const float* from) { return _mm256_loadu_ps(from); }
inline Vec load(const Float16* from) { return _mm256_cvtph_ps(load_bits(from)); }

using Bytes [[gnu::vector_size(sizeof(Vec))]] = std::int8_t;
inline constexpr Bytes kToHighHalves = {-1, -1, 0,  1,  -1, -1, 2,  3,  -1, -1, 4,
                                        5,  -1, -1, 6,  7,  -1, -1, 8,  9,  -1, -1,
                                        10, 11, -1, -1, 12, 13, -1, -1, 14, 15};

// The broadcast is free in the load, which leaves one shuffle where a widen and a shift take two.
inline Vec load(const BFloat16* from) {
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_bits(from)),
                                                 reinterpret_cast<__m256i>(kToHighHalves)));
}

// Left to itself, a compiler keeps the pattern in a register, and spills one of the kernel's sums.
inline Vec load_in_one_register(const BFloat16* from) {
  __m256i bits = _mm256_broadcastsi128_si256(load_bits(from));
  asm("vpshufb %1, %0, %0" : "+x"(bits) : "m"(kToHighHalves));
  return _mm256_castsi256_ps(bits);
}

// FP8 to the bits of a half: the sign extends and all moves up by 7. That leaves a copy of the sign
// in the top bit of the exponent, which must be 0, or 1 for NaN. Only NaN's all-ones code carries
// into that bit when 1 is added.
inline __m256i halves_of(__m128i bytes) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes), 7);
  const __m256i carried = _mm256_add_epi16(moved, _mm256_set1_epi16(0x80));
  return _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}

inline Vec load(const Float8* from) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return _mm256_cvtph_ps(_mm256_castsi256_si128(halves_of(bytes)));
}

inline void load_two(const Float8* from, Vec* to) {
  const __m256i halves = halves_of(load_bits(from));
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

// Interleaving with zeros widens in one instruction, the load included. It works within each half
// of a vector, so the channels come out as 0-3 8-11 and 4-7 12-15.
inline void load_two(const BFloat16* from, Vec* to) {
  const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  to[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(_mm256_setzero_si256(), bits));
  to[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(_mm256_setzero_si256(), bits));
}

constexpr int channels_in_turn(BFloat16 /*type*/) { return 4; }

inline void to_channel_order(BFloat16 /*type*/, Vec* two) {
  const Vec low = _mm256_permute2f128_ps(two[0], two[1], 0x20);
  two[1] = _mm256_permute2f128_ps(two[0], two[1], 0x31);
  two[0] = low;
}

inline void store(Vec v, float* to) { _mm256_storeu_ps(to, v); }

inline void store(Vec v, Float16* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline void store(Vec v, BFloat16* to) {
  const __m256i bits = _mm256_castps_si256(v);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff));
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_UNORD_Q));
  const __m256i high = _mm256_srli_epi32(_mm256_or_si256(rounded, nan), 16);
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(to),
      _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1)));
}

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline Vec to_exponent(Vec v) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23));
}

inline Vec zero_where_less(Vec v, Vec a, Vec b) {
  return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), v);
}

template <int kDistance>
Vec swap_lanes(Vec v) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(v, v, 1);
  return _mm256_shuffle_ps(v, v, kDistance == 2 ? 0x4e : 0xb1);
}

inline Vec lane_sums(const Vec* v) {
  const auto lanes = [](Vec a, Vec b) {
    return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
  };
  const Vec low = lanes(lanes(v[0], v[1]), lanes(v[2], v[3]));
  const Vec high = lanes(lanes(v[4], v[5]), lanes(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

#define OCTAVO_NIBBLE_TABLE

// A shuffle looks up bytes, so a value's two bytes lie in tables of their own.
struct alignas(32) NibbleTable {
  constexpr void set(int code, BFloat16 value) {
    low[code] = value.bits & 0xff;
    high[code] = value.bits >> 8;
  }

  static void look_up(const Nibbles* from, const NibbleTable& first, const NibbleTable& second,
                      BFloat16* to) {
    const __m256i bytes = _mm256_cvtepu8_epi16(load_bits(from));
    const __m256i codes = (bytes | _mm256_slli_epi16(bytes, 4)) & _mm256_set1_epi8(15);
    const auto part = [&](const std::uint8_t* a, const std::uint8_t* b) {
      return _mm256_shuffle_epi8(_mm256_set_m128i(load_bits(b), load_bits(a)), codes);
    };
    const __m256i lows = part(first.low, second.low);
    const __m256i highs = part(first.high, second.high);
    const __m256i a = _mm256_unpacklo_epi8(lows, highs);
    const __m256i b = _mm256_unpackhi_epi8(lows, highs);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute2x128_si256(a, b, 0x20));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 16), _mm256_permute2x128_si256(a, b, 0x31));
  }

  std::uint8_t low[16];
  std::uint8_t high[16];
};

#define OCTAVO_INTEGER_DOT

inline Vec load(const Pair<Int8>* from) {
  return _mm256_castsi256_ps(_mm256_cvtepi8_epi16(load_bits(from)));
}

// As with add_product, the compiler must keep the order of these and the registers of the sums.
inline Vec dot_integers(Vec a, Vec b, Vec c) {
  Vec products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(c), "=&x"(products)
               : "x"(a), "x"(b));
  return c;
}

// A head is a multiple of two vectors, so `count` is always that.
inline void load_two_paired(const Int8* low, const Int8* high, Vec* to, int /*count*/) {
  const __m256i a = _mm256_cvtepi8_epi16(load_bits(low));
  const __m256i b = _mm256_cvtepi8_epi16(load_bits(high));
  to[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(a, b));
  to[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(a, b));
}

inline void to_channel_order(Int8 /*type*/, Vec* two) { to_channel_order(BFloat16{}, two); }

// The even channels, and the odd ones.
inline void load_two_paired(const Nibbles* low, const Nibbles* high, Vec* to, int /*count*/) {
  static constexpr Bytes kToHighBytes = {-1, 0,  -1, 8,  -1, 1,  -1, 9,  -1, 2,  -1,
                                         10, -1, 3,  -1, 11, -1, 4,  -1, 12, -1, 5,
                                         -1, 13, -1, 6,  -1, 14, -1, 7,  -1, 15};
  const auto eight = [](const Nibbles* from) {
    return _mm256_broadcastq_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  };
  __m256i bytes = _mm256_blend_epi32(eight(low), eight(high), 0xcc);
  asm("vpshufb %1, %0, %0" : "+x"(bytes) : "m"(kToHighBytes));  // See load_in_one_register.
  to[0] = _mm256_castsi256_ps(_mm256_srai_epi16(_mm256_slli_epi16(bytes, 4), 12));
  to[1] = _mm256_castsi256_ps(_mm256_srai_epi16(bytes, 12));
}

inline void to_channel_order(Nibbles /*type*/, Vec* two) {
  const Vec low = _mm256_unpacklo_ps(two[0], two[1]);
  two[1] = _mm256_unpackhi_ps(two[0], two[1]);
  two[0] = low;
  to_channel_order(BFloat16{}, two);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
