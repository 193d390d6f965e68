// The activation functions, each to a few last places of a float. What would be below 2^-91 is 0.
#pragma once

#include <numbers>

#include "backends/cpu/kernels/exp.h"

namespace octavo::cpu::OCTAVO_TARGET {

inline Vec magnitude(Vec x) { return max(x, -x); }

/// By Horner's rule, from the highest power's coefficient.
template <int kTerms>
[[gnu::always_inline]] inline Vec polynomial(Vec x, const float (&coefficients)[kTerms]) {
  Vec sum = splat(coefficients[0]);
  unroll<kTerms - 1>([&](int i) { sum = fma(sum, x, splat(coefficients[i + 1])); });
  return sum;
}

// With e = exp(-|x|), which cannot overflow, the sigmoid is 1 / (1 + e) or e / (1 + e).
inline Vec times_sigmoid(Vec factor, Vec x) {
  const Vec e = exp(-magnitude(x));
  return factor * max(zero_where_less(splat(1), x, splat(0)), e) / (splat(1) + e);
}

inline Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
inline Vec silu(Vec x) { return times_sigmoid(x, x); }

inline Vec tanh(Vec x) {
  tanh_in_place<1>(&x);
  return x;
}

/// (1 + tanh(u)) / 2 is sigmoid(2u).
inline Vec gelu_tanh(Vec x) {
  constexpr float kLinear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return times_sigmoid(x, x * fma(x * x, splat(kLinear * 0.044715F), splat(kLinear)));
}

/// The normal distribution's tail past |x| is exp(-x^2 / 2) times a smooth function of t.
inline Vec gelu(Vec x) {
  // A fit of that function divided by t, for |x| up to 14; its relative error is 7e-8.
  constexpr float kFit[] = {0.026168901F, -0.15490311F, 0.3002949F,   -0.21037787F, 0.2048077F,
                            0.03168129F,  0.10405272F,  0.098475635F, 0.09979981F};
  const Vec t = splat(1) / fma(magnitude(x), splat(0.25F), splat(1));
  const Vec tail = exp(x * x * splat(-0.5F)) * (t * polynomial(t, kFit));
  return x * (x < splat(0) ? tail : splat(1) - tail);
}

/// max(x, 0) + log(1 + e), where the logarithm is the series of 2 artanh(s), for s up to 1/3.
inline Vec softplus(Vec x) {
  constexpr float kSeries[] = {2 / 13.F, 2 / 11.F, 2 / 9.F, 2 / 7.F, 2 / 5.F, 2 / 3.F, 2};
  const Vec e = exp(-magnitude(x));
  const Vec s = e / (splat(2) + e);
  return fma(s, polynomial(s * s, kSeries), max(splat(0), x));
}

}  // namespace octavo::cpu::OCTAVO_TARGET
