// The exponential and the hyperbolic tangent.
#pragma once

#include <numbers>

#include "cpu/kernels/loops.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// e^x as `power * (1 + r * slope)`, where power is a power of two.
struct Exponential {
  explicit Exponential(Vec x) {
    constexpr float kLog2E = std::numbers::log2e_v<float>;
    // Adding this rounds to an integer n, and leaves n plus the exponent's bias in the low bits.
    constexpr float kRounder = 0x1.8p23F + 127;
    // The minimax fit of (2^r - 1) / r on [-1/2, 1/2]; its relative error is 1e-8.
    constexpr float kFit[] = {0.00015403512F, 0.0013390735F, 0.009618238F,
                              0.055503573F,   0.24022649F,   std::numbers::ln2_v<float>};
    const Vec rounded = fma(x, splat(kLog2E), splat(kRounder));
    power = to_exponent(rounded);
    const Vec minus_n = splat(kRounder) - rounded;
    if constexpr (kFused) {
      r = fma(x, splat(kLog2E), minus_n);
    } else {
      // Rounding x * log2(e) would cost |x| last places. The product with kHigh is exact.
      constexpr float kHigh = 355 / 512.0F;
      constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
      r = fma(minus_n, splat(kLow), fma(minus_n, splat(kHigh), x)) * splat(kLog2E);
    }
    slope = splat(kFit[0]);
    unroll<5>([&](int i) { slope = fma(slope, r, splat(kFit[i + 1])); });
  }

  Vec power;
  Vec r;
  Vec slope;
};

/// For x <= 0. It is exactly 1 at 0, and NaN for NaN.
inline Vec exp(Vec x) {
  // Smaller weights become 0 before their products with values can turn subnormal, and so slow.
  constexpr float kSmallest = -64;
  const Exponential e(x);
  return zero_where_less(e.power * fma(e.slope, e.r, splat(1)), x, splat(kSmallest));
}

/// From e^2x - 1, which keeps its relative accuracy near 0.
inline Vec tanh(Vec x) {
  constexpr float kSaturated = 20;
  const Exponential e(-max(splat(-kSaturated), -max(splat(-kSaturated), x + x)));
  const Vec less_one = fma(e.power, e.slope * e.r, e.power - splat(1));
  return less_one / (less_one + splat(2));
}

}  // namespace octavo::cpu::OCTAVO_TARGET
