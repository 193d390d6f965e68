// What a layer may do to a panel's scores before the softmax.
#pragma once

#include "backends/cpu/kernels/exp.h"

namespace octavo::cpu::OCTAVO_TARGET {

[[gnu::flatten]] inline void cap_scores(float* scores, int count, float cap) {
  const Vec inverse = splat(1 / cap);
  for (float* at = scores; at < scores + count; at += kChains * kLanes) {
    Vec x[kChains];
    unroll<kChains>([&](int i) { x[i] = load(at + (i * kLanes)) * inverse; });
    tanh_in_place<kChains>(x);
    unroll<kChains>([&](int i) { store(x[i] * splat(cap), at + (i * kLanes)); });
  }
}

/// Distances are counted in integers, since past 2^24 a float's rounding would follow the panel.
inline void add_alibi(float* scores, int keys, int width, const Alibi& alibi) {
  const int stride = width > kLanes ? width : kLanes;
  const int keys_per_vector = stride / width;
  for (int lane = 0; lane < stride; lane += kLanes) {
    const Vec slope = -load(alibi.slope + lane);
    Integers offset;
    std::memcpy(&offset, alibi.offset + lane, sizeof offset);
    for (int i = lane; i < keys * width; i += stride, offset -= keys_per_vector) {
      const Vec distance = __builtin_convertvector(offset, Vec);
      store(fma(slope, max(distance, -distance), load(scores + i)), scores + i);
    }
  }
}

[[gnu::flatten]] inline void add_rectified(const float* scores, int keys, int width,
                                           const float* weights, float* totals) {
  for (int first = 0; first < keys; first += kLanes, scores += kLanes * width) {
    Vec sums[kLanes];
    unroll<kLanes>([&](int key) { sums[key] = splat(0); });
    for (int row = 0; row < width; row += kLanes) {
      const Vec weight = load(weights + row);
      unroll<kLanes>([&](int key) {
        sums[key] = fma(max(splat(0), load(scores + (key * width) + row)), weight, sums[key]);
      });
    }
    store(load(totals + first) + lane_sums(sums), totals + first);
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
