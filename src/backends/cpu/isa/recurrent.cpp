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

float sum_squares(const float* x, int count) {
  Vec sums[kLanes] = {};
  for (int i = 0; i < count; i += kLanes) sums[0] = fma(load(x + i), load(x + i), sums[0]);
  return lane_sums(sums)[0];
}

void scale(float* x, int count, float factor) {
  for (int i = 0; i < count; i += kLanes) store(load(x + i) * splat(factor), x + i);
}

void prepare_decays(const ScanToken& token, int count) {
  // exp holds for positive numbers too, up to a little past the point at which it is infinite.
  constexpr float kPastOverflow = 100;
  for (int i = 0; i < count; i += kLanes) {
    const Vec decay = exp(-max(splat(-kPastOverflow), -load(token.channel_decays + i)));
    store(decay, token.channel_decays + i);
    store(decay * load(token.key + i), token.decayed_key + i);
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
