// AVX-512 F, BW, DQ and VL, and optionally BF16, VNNI and VBMI together. vec.h describes the
// operations.
#pragma once

#include <immintrin.h>

#include "backends/cpu/elements.h"
#include "formats/fp8_e4m3.h"

namespace octavo::cpu::OCTAVO_TARGET {

using Vec = __m512;
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
inline constexpr bool kFused = true;

inline Vec splat(float x) { return _mm512_set1_ps(x); }

inline __mmask16 first_lanes(int count) { return static_cast<__mmask16>((1U << count) - 1); }

inline __m256i load_bits(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

inline Vec widen_bfloat16(__m256i bits) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const Float16* from) { return _mm512_cvtph_ps(load_bits(from)); }
inline Vec load(const BFloat16* from) { return widen_bfloat16(load_bits(from)); }

inline Vec load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
inline Vec load_first(const Float16* from, int count) {
  return _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}
inline Vec load_first(const BFloat16* from, int count) {
  return widen_bfloat16(_mm256_maskz_loadu_epi16(first_lanes(count), from));
}

// FP8 to the bits of a half, as in avx2.h.
inline __m512i halves_of(__m256i bytes) {
  const __m512i moved = _mm512_slli_epi16(_mm512_cvtepi8_epi16(bytes), 7);
  const __m512i carried = _mm512_add_epi16(moved, _mm512_set1_epi16(0x80));
  return _mm512_xor_si512(moved, _mm512_and_si512(carried, _mm512_set1_epi16(0x4000)));
}

inline Vec load_first(const Float8* from, int count) {
  const __m256i bytes = _mm256_maskz_loadu_epi8(first_lanes(count), from);
  return _mm512_cvtph_ps(_mm512_castsi512_si256(halves_of(bytes)));
}

inline Vec load(const Float8* from) { return load_first(from, kLanes); }

inline void load_two(const Float8* from, Vec* to) {
  const __m512i halves = halves_of(load_bits(from));
  to[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
  to[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
}

// Interleaving with zeros widens in one instruction. It works within each quarter of a vector, so
// the two vectors take four channels each in turn.
inline void load_two(const BFloat16* from, Vec* to) {
  const __m512i bits = _mm512_loadu_si512(from);
  to[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(_mm512_setzero_si512(), bits));
  to[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(_mm512_setzero_si512(), bits));
}

inline void to_channel_order(BFloat16 /*type*/, Vec* two) {
  const __m512i low = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  const Vec first = _mm512_permutex2var_ps(two[0], low, two[1]);
  two[1] = _mm512_permutex2var_ps(two[0], high, two[1]);
  two[0] = first;
}

inline Vec load_quads(const std::byte* const* from) {
  const auto quad = [&](int i) { return _mm_loadu_ps(reinterpret_cast<const float*>(from[i])); };
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_set_m128(quad(1), quad(0))),
                            _mm256_set_m128(quad(3), quad(2)), 1);
}

inline Vec splat_quad(const float* from) { return _mm512_broadcast_f32x4(_mm_loadu_ps(from)); }

inline void store(Vec v, float* to) { _mm512_storeu_ps(to, v); }

inline void store(Vec v, Float16* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline void store(Vec v, BFloat16* to) {
  const __m512i bits = _mm512_castps_si512(v);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i rounded = _mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff));
  const __mmask16 nan = _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q);
  const __m512i kept = _mm512_mask_mov_epi32(rounded, nan, _mm512_set1_epi32(-1));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtepi32_epi16(_mm512_srli_epi32(kept, 16)));
}

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }

inline Vec to_exponent(Vec v) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}

inline Vec zero_where_less(Vec v, Vec a, Vec b) {
  return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_NLT_UQ), v);
}

template <int kDistance>
Vec swap_lanes(Vec v) {
  if constexpr (kDistance >= 4) return _mm512_shuffle_f32x4(v, v, kDistance == 8 ? 0x4e : 0xb1);
  return _mm512_shuffle_ps(v, v, kDistance == 2 ? 0x4e : 0xb1);
}

inline Vec lane_sums(const Vec* v) {
  const auto lanes = [](Vec a, Vec b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
  };
  const auto quarters = [](Vec a, Vec b) {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  };
  const auto four = [&](const Vec* w) { return lanes(lanes(w[0], w[1]), lanes(w[2], w[3])); };
  return quarters(quarters(four(v), four(v + 4)), quarters(four(v + 8), four(v + 12)));
}

#define OCTAVO_NIBBLE_TABLE

struct alignas(32) NibbleTable {
  constexpr void set(int code, BFloat16 value) { values[code] = value; }

  static void look_up(const Nibbles* from, const NibbleTable& first, const NibbleTable& second,
                      BFloat16* to) {
    const __m512i bytes =
        _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    const __m512i codes = (bytes | _mm512_slli_epi32(bytes, 12)) & _mm512_set1_epi16(15);
    const __m512i in_second = _mm512_maskz_set1_epi16(0xffff0000, 16);
    const __m512i tables =
        _mm512_inserti64x4(_mm512_castsi256_si512(load_bits(&first)), load_bits(&second), 1);
    _mm512_storeu_si512(to, _mm512_permutexvar_epi16(codes | in_second, tables));
  }

  BFloat16 values[16];
};

#define OCTAVO_INTEGER_DOT

// `count` is a constant, of 16 or 32.
inline __m512i widen_codes(const void* from, int count) {
  return _mm512_cvtepi8_epi16(
      count == kLanes ? _mm256_zextsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)))
                      : load_bits(from));
}

inline Vec load(const Pair<Int8>* from) {
  return _mm512_castsi512_ps(widen_codes(from, 2 * kLanes));
}

inline Vec load_first(const Pair<Int8>* from, int count) {
  return _mm512_castsi512_ps(
      _mm512_cvtepi8_epi16(_mm256_maskz_loadu_epi16(first_lanes(count), from)));
}

// As with add_product, the compiler must keep the order of these and the registers of the sums.
inline Vec dot_integers(Vec a, Vec b, Vec c) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
  Vec products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(c), "=&v"(products)
               : "v"(a), "v"(b));
#endif
  return c;
}

inline void interleave_halves(__m512i a, __m512i b, Vec* to) {
  to[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(a, b));
  to[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(a, b));
}

inline void load_two_paired(const Int8* low, const Int8* high, Vec* to, int count) {
  interleave_halves(widen_codes(low, count), widen_codes(high, count), to);
}

inline void to_channel_order(Int8 /*type*/, Vec* two) { to_channel_order(BFloat16{}, two); }

// The even channels, and the odd ones.
inline void load_two_paired(const Nibbles* low, const Nibbles* high, Vec* to, int count) {
  const auto bytes_of = [&](const Nibbles* from) {
    const auto* at = reinterpret_cast<const __m128i*>(from);
    return count == kLanes ? _mm_loadl_epi64(at) : _mm_loadu_si128(at);
  };
  const __m128i a = bytes_of(low);
  const __m128i b = bytes_of(high);
  const __m512i bytes =
      _mm512_cvtepi8_epi16(_mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b)));
  to[0] = _mm512_castsi512_ps(_mm512_srai_epi16(_mm512_slli_epi16(bytes, 12), 12));
  to[1] = _mm512_castsi512_ps(_mm512_srai_epi16(bytes, 4));
}

inline void to_channel_order(Nibbles /*type*/, Vec* two) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const Vec first = _mm512_permutex2var_ps(two[0], low, two[1]);
  two[1] = _mm512_permutex2var_ps(two[0], _mm512_add_epi32(low, _mm512_set1_epi32(8)), two[1]);
  two[0] = first;
}

#ifdef OCTAVO_BF16_DOT
#define OCTAVO_PAIRED_KEYS

using Halves [[gnu::vector_size(sizeof(Vec))]] = std::uint16_t;
inline constexpr Halves kPlace = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                  16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

inline Vec load(const BFloat16Pair* from) { return _mm512_loadu_ps(from); }

inline Vec load_first(const BFloat16Pair* from, int count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}

inline Vec dot_pairs(Vec a, Vec b, Vec c) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

inline void load_two_paired(const BFloat16* low, const BFloat16* high, Vec* to) {
  interleave_halves(_mm512_loadu_si512(low), _mm512_loadu_si512(high), to);
}

inline void store_two(const Vec* from, BFloat16* to) {
  _mm512_storeu_si512(to, reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(from[1], from[0])));
}

// A permute looks up a byte by the 7 bits of a code's magnitude.
inline void to_bfloat16(Vec codes, Vec* to) {
  struct alignas(sizeof(Vec)) Table {
    std::uint8_t bytes[2][128];
  };
  static constexpr Table kTable = [] {
    Table table{};
    for (int code = 0; code < 128; ++code) {
      const auto bits = __builtin_bit_cast(std::uint32_t, formats::Fp8E4M3::value_of(code));
      table.bytes[0][code] = (bits >> 16) & 0xff;
      table.bytes[1][code] = bits >> 24;
    }
    return table;
  }();
  const __m512i bytes = _mm512_castps_si512(codes);
  const auto look_up = [&](const std::uint8_t* table) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table), bytes, _mm512_load_si512(table + 64));
  };
  const __m512i low = look_up(kTable.bytes[0]);
  const __m512i high = look_up(kTable.bytes[1]) | (bytes & _mm512_set1_epi8(-128));
  to[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high));
  to[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high));
}

// The channels come out in the order of load_two for bfloat16.
inline void load_two_paired(const Float8* low, const Float8* high, Vec* to) {
  const auto in_turn = reinterpret_cast<__m512i>((kPlace * 0x0101) + 0x4000);  // 0, 64, 1, 65, ...
  const __m512i codes = _mm512_permutex2var_epi8(_mm512_castsi256_si512(load_bits(low)), in_turn,
                                                 _mm512_castsi256_si512(load_bits(high)));
  to_bfloat16(_mm512_castsi512_ps(codes), to);
}

inline Vec round_to_pairs(Vec a, Vec b, int distance) {
  const auto step = static_cast<std::uint16_t>(distance);
  const auto within = static_cast<std::uint16_t>(distance - 1);
  const Halves lane = kPlace >> 1;
  const Halves from = (2 * lane) - (lane & within) + ((kPlace & 1) * step);
  return _mm512_castsi512_ps(_mm512_permutexvar_epi16(
      reinterpret_cast<__m512i>(from), reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(b, a))));
}
#endif

}  // namespace octavo::cpu::OCTAVO_TARGET
