// Compiled once for each width of vector, under the rule at the top of kernel_set.cpp.

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/recurrent/gated_delta.h"
#include "backends/cpu/recurrent/mamba2.h"
#include "backends/cpu/recurrent_kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

[[gnu::flatten]] void convolve(const ConvWindow& in, float* out) {
  const ConvWindow window = in;
  for (int c = 0; c < window.channels; c += kLanes) {
    Vec sum = load(window.weights + (window.width * window.stride) + c);
    for (int i = 0; i < window.width; ++i) {
      sum = fma(load(window.weights + (i * window.stride) + c), load(window.inputs[i] + c), sum);
    }
    store(window.silu ? silu(sum) : sum, out + c);
  }
}

// The vectors that a loop over a token's padded array takes at a time.
constexpr int kVectors = kLanes > 8 ? 2 : 4;
static_assert(kTokenPadding % (kVectors * kLanes) == 0);

[[gnu::flatten]] float sum_squares(const float* x, int count) {
  Vec sums[kLanes] = {};
  for (const float* const end = x + count; x < end; x += kVectors * kLanes) {
    unroll<kVectors>(
        [&](int i) { add_product(sums[i], load(x + (i * kLanes)), load(x + (i * kLanes))); });
  }
  unroll<kVectors - 1>([&](int i) {
    sums[0] += sums[i + 1];
    sums[i + 1] = splat(0);
  });
  return lane_sums(sums)[0];
}

[[gnu::flatten]] void scale(float* x, int count, float factor) {
  for (const float* const end = x + count; x < end; x += kVectors * kLanes) {
    unroll<kVectors>(
        [&](int i) { store(load(x + (i * kLanes)) * splat(factor), x + (i * kLanes)); });
  }
}

[[gnu::flatten]] void prepare_decays(const ScanToken& in, int count) {
  // exp holds for positive numbers too, up to a little past the point at which it is infinite.
  constexpr float kPastOverflow = 100;
  const ScanToken token = in;
  for (int first = 0; first < count; first += kVectors * kLanes) {
    Vec decays[kVectors];
    unroll<kVectors>([&](int i) {
      decays[i] = -max(splat(-kPastOverflow), -load(token.channel_decays + first + (i * kLanes)));
    });
    exp_in_place<kVectors>(decays);
    unroll<kVectors>([&](int i) {
      const int channel = first + (i * kLanes);
      store(decays[i], token.channel_decays + channel);
      store(decays[i] * load(token.key + channel), token.decayed_key + channel);
    });
  }
}

}  // namespace

extern const RecurrentKernels kRecurrent = {
    .delta_scan = {.run = gated_delta<HeadDecay>,
                   .row_step = kQuarters,
                   .column_step = kStripColumns},
    .channel_delta_scan = gated_delta<ChannelDecay>,
    .plain_scan = {.run = mamba2, .row_step = kQuarters, .column_step = kLanes},
    .convolve = convolve,
    .sum_squares = sum_squares,
    .scale = scale,
    .prepare_decays = prepare_decays,
};

}  // namespace octavo::cpu::OCTAVO_TARGET
