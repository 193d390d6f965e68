// Stands in for the library's avx512.h: 16 lanes, as four portable vectors. Nothing is inlined,
// which keeps the unrolled kernels quick to compile.
#pragma once

#include <type_traits>

#include "formats/fp8_e4m3.h"

#pragma push_macro("OCTAVO_TARGET")
#undef OCTAVO_TARGET
#define OCTAVO_TARGET quarter
#include "backends/cpu/simd/portable.h"
#pragma pop_macro("OCTAVO_TARGET")

namespace octavo::cpu::OCTAVO_TARGET {

using Vec [[gnu::vector_size(64)]] = float;
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
inline constexpr bool kFused = false;

/// The vector whose lanes from i on are `make(i)`, which is a float or a portable vector.
template <class Make>
Vec build(const Make& make) {
  float lanes[kLanes];
  constexpr int kStep = std::is_same_v<decltype(make(0)), float> ? 1 : quarter::kLanes;
  for (int i = 0; i < kLanes; i += kStep) {
    const auto part = make(i);
    std::memcpy(lanes + i, &part, sizeof part);
  }
  Vec v;
  std::memcpy(&v, lanes, sizeof v);
  return v;
}

inline quarter::Vec quarter_at(const Vec& v, int i) {
  return quarter::Vec{v[i], v[i + 1], v[i + 2], v[i + 3]};
}

[[gnu::noinline]] inline Vec splat(float x) {
  return build([&](int /*i*/) { return x; });
}

template <class T>
  requires requires(const T* from) { quarter::load(from); }
[[gnu::noinline]] Vec load(const T* from) {
  return build([&](int i) { return quarter::load(from + i); });
}

[[gnu::noinline]] inline Vec load(const BFloat16Pair* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Two vectors of bfloat16 take four channels each in turn.
inline int channel_in(int vector, int lane) { return (lane / 4 * 8) + (vector * 4) + (lane % 4); }

[[gnu::noinline]] inline void load_two(const BFloat16* from, Vec* to) {
  for (int v = 0; v < 2; ++v)
    to[v] = build([&](int i) { return quarter::load(from + channel_in(v, i)); });
}

[[gnu::noinline]] inline void to_channel_order(BFloat16 /*type*/, Vec* two) {
  float sorted[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i)
    sorted[channel_in(i / kLanes, i % kLanes)] = two[i / kLanes][i % kLanes];
  std::memcpy(two, sorted, sizeof sorted);
}

[[gnu::noinline]] inline Vec load_quads(const std::byte* const* from) {
  return build([&](int i) { return quarter::load(reinterpret_cast<const float*>(from[i / 4])); });
}

[[gnu::noinline]] inline Vec splat_quad(const float* from) {
  return build([&](int /*i*/) { return quarter::load(from); });
}

template <class T>
[[gnu::noinline]] void store(Vec v, T* to) {
  for (int i = 0; i < kLanes; i += quarter::kLanes) quarter::store(quarter_at(v, i), to + i);
}

[[gnu::noinline]] inline Vec fma(Vec a, Vec b, Vec c) { return (a * b) + c; }
[[gnu::noinline]] inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
[[gnu::noinline]] inline Vec zero_where_less(Vec v, Vec a, Vec b) { return a < b ? Vec{} : v; }

[[gnu::noinline]] inline Vec to_exponent(Vec v) {
  return build([&](int i) { return quarter::to_exponent(quarter_at(v, i)); });
}

template <int kDistance>
[[gnu::noinline]] Vec swap_lanes(Vec v) {
  return build([&](int i) -> float { return v[i ^ kDistance]; });
}

[[gnu::noinline]] inline Vec lane_sums(const Vec* v) {
  return build([&](int i) -> float {
    Vec sum = v[i] + swap_lanes<1>(v[i]);
    sum += swap_lanes<2>(sum);
    return (sum[0] + sum[4]) + (sum[8] + sum[12]);
  });
}

// VDPBF16PS adds the high halves' product first. Both products are exact.
[[gnu::noinline]] inline Vec dot_pairs(Vec a, Vec b, Vec c) {
  using Bits [[gnu::vector_size(64)]] = std::uint32_t;
  const auto high = [](Vec v) {
    return reinterpret_cast<Vec>(reinterpret_cast<Bits>(v) & ~0xffffU);
  };
  const auto low = [](Vec v) { return reinterpret_cast<Vec>(reinterpret_cast<Bits>(v) << 16); };
  return fma(low(a), low(b), fma(high(a), high(b), c));
}

#define OCTAVO_PAIRED_KEYS

inline float pair_of(BFloat16 low, BFloat16 high) {
  return __builtin_bit_cast(float, BFloat16Pair{.low = low, .high = high});
}

[[gnu::noinline]] inline void load_two_paired(const BFloat16* low, const BFloat16* high, Vec* to) {
  for (int v = 0; v < 2; ++v)
    to[v] = build([&](int i) { return pair_of(low[channel_in(v, i)], high[channel_in(v, i)]); });
}

[[gnu::noinline]] inline Vec round_to_pairs(Vec a, Vec b, int distance) {
  BFloat16 rounded[2 * kLanes];
  store(a, rounded);
  store(b, rounded + kLanes);
  return build([&](int i) {
    const int low = (i / distance * 2 * distance) + (i % distance);
    return pair_of(rounded[low], rounded[low + distance]);
  });
}

inline BFloat16 bfloat16_of(Float8 code) {
  const float value = formats::Fp8E4M3::value_of(code.bits);
  return {static_cast<std::uint16_t>(__builtin_bit_cast(std::uint32_t, value) >> 16)};
}

[[gnu::noinline]] inline void to_bfloat16(Vec codes, Vec* to) {
  Float8 at[sizeof codes];
  std::memcpy(at, &codes, sizeof codes);
  for (int half = 0; half < 2; ++half) {
    to[half] = build([&](int i) {
      const int low = 2 * channel_in(half, i);
      return pair_of(bfloat16_of(at[low]), bfloat16_of(at[low + 1]));
    });
  }
}

[[gnu::noinline]] inline void load_two_paired(const Float8* low, const Float8* high, Vec* to) {
  BFloat16 rows[2][2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) {
    rows[0][i] = bfloat16_of(low[i]);
    rows[1][i] = bfloat16_of(high[i]);
  }
  load_two_paired(rows[0], rows[1], to);
}

#define OCTAVO_INTEGER_DOT

inline float pair_of(std::int16_t low, std::int16_t high) {
  return __builtin_bit_cast(float, Int16Pair{.low = low, .high = high});
}

inline std::int16_t code_at(const Int8* row, int channel) { return row[channel].code; }

inline std::int16_t code_at(const Nibbles* row, int channel) {
  return static_cast<std::int16_t>((((row[channel / 2].bits >> (channel % 2 * 4)) & 15) ^ 8) - 8);
}

[[gnu::noinline]] inline Vec load(const Pair<Int8>* from) {
  return build([&](int i) { return pair_of(from[i].low.code, from[i].high.code); });
}

template <class Code>
[[gnu::noinline]] void load_two_paired(const Code* low, const Code* high, Vec* to, int count) {
  for (int v = 0; v < 2; ++v) {
    to[v] = build([&](int i) {
      const int channel = (v * kLanes) + i;
      return channel < count ? pair_of(code_at(low, channel), code_at(high, channel)) : 0.0F;
    });
  }
}

[[gnu::noinline]] inline Vec dot_integers(Vec a, Vec b, Vec c) {
  using Integers [[gnu::vector_size(64)]] = std::int32_t;
  const auto x = reinterpret_cast<Integers>(a);
  const auto y = reinterpret_cast<Integers>(b);
  return reinterpret_cast<Vec>(reinterpret_cast<Integers>(c) + ((x >> 16) * (y >> 16)) +
                               ((x << 16 >> 16) * (y << 16 >> 16)));
}

}  // namespace octavo::cpu::OCTAVO_TARGET
