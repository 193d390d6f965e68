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

/// The addresses [begin, end). They are only ever prefetched, which cannot fault.
struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
};

/// Walks a list of extents, and then rests on the last address.
struct Stream {
  std::uintptr_t at;
  std::uintptr_t end;
  std::uintptr_t stride;
  const Extent* next;
  const Extent* last;

  [[gnu::always_inline]] void step() {
    // The builtin would be bunched with its neighbours by the compiler; this stays in place.
#ifdef __x86_64__
    asm volatile("prefetcht0 (%0)" : : "r"(at));
#elif defined(__aarch64__)
    asm volatile("prfm pldl1keep, [%0]" : : "r"(at));
#else
    __builtin_prefetch(reinterpret_cast<const void*>(at));
#endif
    at += stride;
    if (at < end) [[likely]] {
      return;
    }
    if (next == last) {
      at -= stride;
      stride = 0;
    } else {
      at = next->begin;
      end = next->end;
      ++next;
    }
  }
};

struct Prefetcher {
  Stream keys;
  Stream values;

  [[gnu::always_inline]] void step() {
    keys.step();
    values.step();
  }
};

}  // namespace octavo::cpu
