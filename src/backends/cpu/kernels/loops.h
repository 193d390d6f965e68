// The loop shapes that the microkernels share.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels.h"
#include "backends/cpu/simd/vec.h"

namespace octavo::cpu::OCTAVO_TARGET {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class Body, int... kIndex>
[[gnu::always_inline, gnu::flatten]] inline void unroll(
    const Body& body, std::integer_sequence<int, kIndex...> /*indices*/) {
  (body(kIndex), ...);
}

/// Calls `body(0)` to `body(kCount - 1)` with no loop, so that arrays of Vec stay in registers.
/// That needs every call inlined, and Clang flattens one level only: so each level asks for it.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unroll(const Body& body) {
#ifdef OCTAVO_SANITIZE  // Unrolled, a sanitizer's checks take minutes to compile.
  for (int i = 0; i < kCount; ++i) body(i);
#else
  unroll(body, std::make_integer_sequence<int, kCount>{});
#endif
}

/// Calls `body(Constant<value>{})`, for a value from 1 to kMax.
template <int kMax, class Body>
void with_constant(int value, const Body& body) {
  if constexpr (kMax > 1) {
    if (value < kMax) return with_constant<kMax - 1>(value, body);
  }
  body(Constant<kMax>{});
}

/// Stands in for the Prefetcher in a kernel that leaves the fetching to others.
struct NoPrefetch {
  void fetch(int /*stream*/) const {}
  void advance() {}
};

/// A kernel's own copy of an `Ahead`. One that multiplies a whole line of T by an instruction, for
/// a single row, runs far ahead of memory.
template <class Ahead, class T, int kRows>
using LocalAhead = std::conditional_t<std::is_same_v<Ahead, Prefetcher> && kRows == 1 &&
                                          kLanes * sizeof(T) == kCacheLine,
                                      InsistentPrefetcher, Ahead>;

enum class Loop : std::uint8_t {
  kWhole,   ///< Unrolled, for a count that is a positive multiple of calls_per_step().
  kRagged,  ///< Unrolled, for any count.
  kRolled,  ///< For a loop that takes little of the time. It is much quicker to compile.
};

constexpr int calls_per_step(int bytes) {
  return bytes < kBytesPerStep ? kBytesPerStep / bytes : 1;
}

/// Calls `body(i)` for i below `count`, where each call loads kBytes of K or V, and steps the
/// prefetcher at its due pace.
template <int kBytes, Loop kLoop = Loop::kRagged, class Ahead, class Body>
[[gnu::always_inline, gnu::flatten]] inline void paced(int count, Ahead& ahead, const Body& body) {
  constexpr int kCalls = calls_per_step(kBytes);
  constexpr int kSteps = ((kCalls * kBytes) + kBytesPerStep - 1) / kBytesPerStep;
  std::ptrdiff_t i = 0;
  if (kLoop == Loop::kWhole && count < kCalls) __builtin_unreachable();
  if constexpr (kLoop != Loop::kRolled) {
    for (; i + kCalls <= count; i += kCalls) {
      unroll<kCalls>([&](int call) __attribute__((flatten)) {
        unroll<kSteps * kStreams>([&](int line) {
          if (line * kCalls / (kSteps * kStreams) != call) return;
          if (line > 0 && line % kStreams == 0) ahead.advance();
          ahead.fetch(line % kStreams);
        });
        body(i + call);
      });
      // A branch among the calls would make GCC move their sums from register to register.
      ahead.advance();
    }
  }
  while (kLoop != Loop::kWhole && i < count) {
    unroll<kStreams>([&](int stream) { ahead.fetch(stream); });
    ahead.advance();
    const std::ptrdiff_t end = kLoop == Loop::kRagged || i + kCalls > count ? count : i + kCalls;
    for (; i < end; ++i) body(i);
  }
}

/// `sum += a * b`, for the inner loops. Left to itself, GCC reorders them and picks FMA forms that
/// move the sums from register to register, until one spills.
[[gnu::always_inline]] inline void add_product(Vec& sum, Vec a, Vec b) {
#ifdef __FMA__
  Vec value = sum;  // An array that is an operand of asm would be kept in memory.
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  sum = value;
#else
  sum = fma(a, b, sum);
#endif
}

template <class T>
inline constexpr int kChannelsIn = std::is_same_v<T, Nibbles> ? 2 : 1;
template <class T>
inline constexpr int kChannelsIn<Pair<T>> = 2;

/// Whether the products of T are summed as integers.
template <class T>
inline constexpr bool kIsInteger = std::is_same_v<T, Int16Pair> || std::is_same_v<T, Pair<Int8>> ||
                                   std::is_same_v<T, Pair<Nibbles>>;

/// What a kernel counts for each channel of T, as it steps the prefetcher. Codes count as widened,
/// which leaves steps enough for the scale after each row.
template <class T>
inline constexpr int kSteppingBytes = kIsInteger<T> ? 2 : sizeof(T) / kChannelsIn<T>;

using Integers [[gnu::vector_size(sizeof(Vec))]] = std::int32_t;

/// As add_product, where each lane holds a T: a number, or a Pair.
template <class T>
[[gnu::always_inline]] inline void add_products(Vec& sum, Vec a, Vec b) {
#ifdef OCTAVO_INTEGER_DOT
  if constexpr (kIsInteger<T>) {
    sum = dot_integers(a, b, sum);
    return;
  }
#endif
#ifdef OCTAVO_BF16_DOT
  if constexpr (kChannelsIn<T> == 2) {
    sum = dot_pairs(a, b, sum);
    return;
  }
#endif
  add_product(sum, a, b);
}

/// What add_products has summed, as floats.
template <class T>
[[gnu::always_inline]] inline Vec as_floats(Vec sum) {
  if constexpr (kIsInteger<T>) return __builtin_convertvector(reinterpret_cast<Integers>(sum), Vec);
  return sum;
}

template <class T>
const T* row_of(const Rows& rows, std::ptrdiff_t index) {
  return reinterpret_cast<const T*>(rows.at[index] + rows.offset);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
