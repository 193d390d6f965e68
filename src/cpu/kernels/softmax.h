// One tile's step of the online softmax.
#pragma once

#include <limits>

#include "cpu/kernels/exp.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// Combines the lanes that belong to one row, where a vector holds several keys of `width` rows.
template <int kDistance = kLanes / 2, class Combine>
Vec across_keys(Vec v, int width, const Combine& combine) {
  if (width > kDistance) return v;
  v = combine(v, swap_lanes<kDistance>(v));
  if constexpr (kDistance > 1) return across_keys<kDistance / 2>(v, width, combine);
  return v;
}

// The maximum starts at the lowest finite float. A row that has seen no key thus gets weights of
// exp(-inf) = 0, where -inf - -inf would give NaN.
template <int kVectors>
[[gnu::flatten]] void softmax_vectors(float* scores, int count, int width, SoftmaxState& state) {
  constexpr int kStride = kVectors * kLanes;
  const float* const end = scores + count;
  Vec top[kVectors];
  unroll<kVectors>([&](int v) { top[v] = load(state.max + (v * kLanes)); });
  for (const float* at = scores; at < end; at += kStride) {
    unroll<kVectors>([&](int v) { top[v] = max(top[v], load(at + (v * kLanes))); });
  }
  if constexpr (kVectors == 1) {
    top[0] = across_keys(top[0], width, [](Vec a, Vec b) { return max(a, b); });
  }

  unroll<kVectors>([&](int v) {
    const int lane = v * kLanes;
    const Vec rescale = exp(load(state.max + lane) - top[v]);
    Vec sum = splat(0);
    for (float* at = scores + lane; at < end; at += kStride) {
      const Vec weight = exp(load(at) - top[v]);
      store(weight, at);
      sum += weight;
    }
    sum = across_keys(sum, width, [](Vec a, Vec b) { return a + b; });
    store(top[v], state.max + lane);
    store(rescale, state.rescale + lane);
    store(fma(load(state.sum + lane), rescale, sum), state.sum + lane);
  });
}

inline void softmax(float* scores, int keys, int width, SoftmaxState& state) {
  constexpr float kUnseen = -std::numeric_limits<float>::infinity();
  int count = keys * width;
  for (; count % kLanes != 0; ++count) scores[count] = kUnseen;
  with_constant<kWidePanelVectors>((width + kLanes - 1) / kLanes, [&](auto vectors) {
    softmax_vectors<decltype(vectors)::value>(scores, count, width, state);
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
