// Fetches the next keys and values from memory while the current ones are multiplied.
//
// A burst of prefetches stalls on the few misses that a core can have in flight. So the
// microkernels call step() at an even pace, and the driver says what lies ahead. K and V advance
// together, because two streams draw more bandwidth than one.
#pragma once

#include <cstdint>

namespace octavo::cpu {

inline constexpr int kCacheLine = 64;

/// A microkernel steps once for each this many bytes of K or V that it loads.
inline constexpr int kBytesPerStep = 2 * kCacheLine;

/// Keys that are contiguous in memory, and their values. The addresses are only ever prefetched,
/// which cannot fault.
struct Span {
  std::uintptr_t key;
  std::uintptr_t key_end;
  std::uintptr_t value;
};

/// The spans that a Prefetcher has yet to walk, each moved to one KV head.
struct Route {
  const Span* next;
  const Span* end;
  std::uintptr_t key_offset;
  std::uintptr_t value_offset;
};

/// Walks a route, and then rests on its last address. It is small enough to live in registers.
struct Prefetcher {
  Span at;
  std::uintptr_t key_stride;
  std::uintptr_t value_stride;
  Route* route;

  [[gnu::always_inline]] void step() {
    prefetch(at.key);
    prefetch(at.value);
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
    at.key_end = span.key_end + route->key_offset;
    at.value = span.value + route->value_offset;
  }

  // The builtin would be bunched with its neighbours by the compiler; this stays in place.
  [[gnu::always_inline]] static void prefetch(std::uintptr_t address) {
#ifdef __x86_64__
    asm volatile("prefetcht0 (%0)" : : "r"(address));
#elif defined(__aarch64__)
    asm volatile("prfm pldl1keep, [%0]" : : "r"(address));
#else
    __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
  }
};

}  // namespace octavo::cpu
