// Fetches the next keys and values from memory while the current ones are multiplied.
//
// A burst of prefetches stalls on the few misses that a core can have in flight. So the
// microkernels call fetch() at an even pace, and the driver says what lies ahead. Four streams draw
// more bandwidth than one or two: both halves of a tile of K and of V, or, where one cache is
// fetched alone, its four quarters. `value` then stands for the second half of that cache.
#pragma once

#include <cstdint>

namespace octavo::cpu {

inline constexpr int kCacheLine = 64;
inline constexpr int kStreams = 4;

/// A microkernel steps once for each this many bytes of K or V that it loads.
inline constexpr int kBytesPerStep = kStreams * kCacheLine;

/// Keys that are contiguous in memory, and their values. The addresses are only ever prefetched,
/// which cannot fault.
struct Span {
  std::uintptr_t key;
  std::uintptr_t key_end;
  std::uintptr_t value;
  std::uintptr_t key_twin;  ///< From a key to its twin in the other half of the tile.
  std::uintptr_t value_twin;
};

/// The spans that a Prefetcher has yet to walk, each moved to one KV head.
struct Route {
  const Span* next;
  const Span* end;
  std::uintptr_t key_offset;
  std::uintptr_t value_offset;
  std::uintptr_t entered;  ///< The first key of the span that is being walked.
  bool steps_in_qk_alone;  ///< Whether QK takes steps enough, so that PV need not pay for any.
};

/// Walks a route, and then rests on its last address. It is small enough to live in registers.
struct Prefetcher {
  Span at;
  std::uintptr_t key_stride;
  std::uintptr_t value_stride;
  Route* route;

  [[nodiscard, gnu::always_inline]] std::uintptr_t address(int stream) const {
    if (stream == 0) return at.key;
    if (stream == 1) return at.value;
    return stream == 2 ? at.key + at.key_twin : at.value + at.value_twin;
  }

  /// A step fetches one line of each stream, and then advances.
  [[gnu::always_inline]] void fetch(int stream) const { prefetch(address(stream)); }

  [[gnu::always_inline]] void advance() {
    at.key += key_stride;
    at.value += value_stride;
    if (at.key >= at.key_end) [[unlikely]] {
      enter_next_span();
    }
  }

  [[gnu::always_inline]] void enter_next_span() {
    if (route->next == route->end) {
      at.key -= key_stride;
      at.value -= value_stride;
      key_stride = value_stride = 0;
      return;
    }
    const Span& span = *route->next++;
    at.key = (span.key + route->key_offset) / kCacheLine * kCacheLine;
    route->entered = at.key;
    at.key_end = span.key_end + route->key_offset;
    at.value = span.value + route->value_offset;
    at.key_twin = span.key_twin;
    at.value_twin = span.value_twin;
  }

  /// Every line that holds one of `bytes` bytes from `start` on.
  [[gnu::always_inline]] static void prefetch_lines(std::uintptr_t start, std::uintptr_t bytes) {
    for (std::uintptr_t at = start / kCacheLine * kCacheLine; at < start + bytes; at += kCacheLine)
      prefetch(at);
  }

  // The builtin would be bunched with its neighbours by the compiler; this stays in place.
  [[gnu::always_inline]] static void prefetch(std::uintptr_t address) {
#if defined(__x86_64__) && defined(__clang__)
    asm volatile("prefetcht1 (%0)" : : "r"(address));
#elif defined(__x86_64__)
    asm volatile("prefetcht1 %a0" : : "p"(address));
#elif defined(__aarch64__)
    asm volatile("prfm pldl1keep, [%0]" : : "r"(address));
#else
    __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
  }
};

/// A core drops the prefetches that come faster than memory answers. This asks for each line twice
/// more, a little later, which pays only in a kernel that has issue slots to spare.
struct InsistentPrefetcher : Prefetcher {
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): kernels hold it by value.
  [[gnu::always_inline]] void fetch(int stream) const {
    constexpr std::uintptr_t kNear = 6 * kCacheLine;
    constexpr std::uintptr_t kFar = 16 * kCacheLine;
    const std::uintptr_t walked = at.key - route->entered;
    prefetch(address(stream));
    prefetch(address(stream) - (walked < kNear ? walked : kNear));
    prefetch(address(stream) - (walked < kFar ? walked : kFar));
  }
};

}  // namespace octavo::cpu
