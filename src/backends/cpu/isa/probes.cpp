// Compiled once for each instruction set, under the rule at the top of kernel_set.cpp.

#include "backends/cpu/probes.h"

#include <cstdint>

#include "backends/cpu/kernels/loops.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

template <int kCount>
float sum_of(const Vec (&vectors)[kCount]) {
  Vec total = splat(0);
  unroll<kCount>([&](int i) { total += vectors[i]; });
  float lanes[kLanes];
  store(total, lanes);
  return lanes[0];
}

/// T is what a lane multiplies at a time.
template <class T>
[[gnu::flatten]] float multiply_probe(float x, std::int64_t flops) {
  constexpr int kSums = kRegisters * 3 / 4;
  Vec sums[kSums];
  unroll<kSums>([&](int i) { sums[i] = splat(static_cast<float>(i)); });
  for (; flops > 0; flops -= std::int64_t{2} * kChannelsIn<T> * kSums * kLanes) {
    unroll<kSums>([&](int i) { add_products<T>(sums[i], splat(x), splat(x)); });
  }
  return sum_of(sums);
}

}  // namespace

#ifdef OCTAVO_BF16_DOT
extern const Probes kProbes = {multiply_probe<float>, multiply_probe<BFloat16Pair>};
#else
extern const Probes kProbes = {multiply_probe<float>, multiply_probe<float>};
#endif

}  // namespace octavo::cpu::OCTAVO_TARGET
