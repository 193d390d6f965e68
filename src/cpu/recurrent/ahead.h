// Fetches the next head's state while this one is swept, a line for a line.
#pragma once

#include "cpu/kernels/loops.h"

namespace octavo::cpu::OCTAVO_TARGET {

inline constexpr int kLineFloats = kCacheLine / sizeof(float);
inline constexpr int kLineVectors = kLineFloats / kLanes;

struct Ahead {
  std::uintptr_t at;

  [[gnu::always_inline]] void fetch(int /*stream*/) {
    Prefetcher::prefetch(at);
    at += kCacheLine;
  }
};

/// Calls `body(ahead)`, with a prefetcher that starts `done` floats into `state`, if there is one.
template <class Body>
[[gnu::always_inline]] inline void with_ahead(std::uintptr_t state, int done, const Body& body) {
  if (state == 0) return body(NoPrefetch{});
  body(Ahead{state + (done * sizeof(float))});
}

}  // namespace octavo::cpu::OCTAVO_TARGET
