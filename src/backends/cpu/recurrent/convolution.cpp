// The driver of the causal convolution. A job is a block of channels, whose last inputs wait as
// floats in a ring of rows.

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/prefetcher.h"
#include "backends/cpu/recurrent/tasks.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

// At width 4, a block's weights, inputs and output fill three quarters of a 32 KiB L1.
constexpr int kBlockChannels = 512;

// The rows of tokens lie too far apart for the processor to prefetch them by itself.
constexpr int kTokensAhead = 4;

void prefetch_row(const std::byte* row, DType dtype, std::int64_t count) {
  Prefetcher::prefetch_lines(reinterpret_cast<std::uintptr_t>(row), count * dtype_size(dtype));
}

template <std::ptrdiff_t kBytes>
void copy_elements(const std::byte* from, std::ptrdiff_t from_stride, std::byte* to,
                   std::ptrdiff_t to_stride, int count) {
  for (int i = 0; i < count; ++i) {
    std::memcpy(to + (i * to_stride * kBytes), from + (i * from_stride * kBytes), kBytes);
  }
}

// Moves a block's channels between floats and an array in which they lie `stride` elements apart.
class Channels {
 public:
  Channels(const View& view, int axis)
      : kernels_(kernels_for(view.dtype)),
        copy_(view.dtype == DType::kFloat32 ? copy_elements<4> : copy_elements<2>),
        stride_(view.strides[axis]) {}

  void read(const std::byte* from, float* to, int count) const {
    if (stride_ == 1) return kernels_.widen(from, to, count);
    alignas(kCacheLine) std::byte packed[kBlockChannels * sizeof(float)];
    copy_(from, stride_, packed, 1, count);
    kernels_.widen(packed, to, count);
  }

  void write(const float* from, std::byte* to, int count) const {
    if (stride_ == 1) return kernels_.store(from, to, count);
    alignas(kCacheLine) std::byte packed[kBlockChannels * sizeof(float)];
    kernels_.store(from, packed, count);
    copy_(packed, 1, to, stride_, count);
  }

 private:
  const Kernels& kernels_;
  decltype(&copy_elements<4>) copy_;
  std::ptrdiff_t stride_;
};

// A workspace's rows: the weights, the bias, the ring and the output.
int workspace_rows(const Conv1dSpec& spec) { return (2 * static_cast<int>(spec.width)) + 2; }

}  // namespace

Needs needs_of(const Conv1dSpec& layer, const Limits& /*limits*/) {
  return {.workspace_bytes = sizeof(float) * workspace_rows(layer) * kBlockChannels};
}

void run(const Context& context, const Convolve& operation) {
  const auto& spec = operation.step.layer<Conv1dSpec>();
  const Conv1dSpec::Inputs& in = operation.inputs;
  const MutableView& state = operation.state;
  const MutableView& out = operation.out;
  const HostStep step(operation.step);
  const auto convolve = recurrent_kernels().convolve;
  const auto width = static_cast<int>(spec.width);
  const Channels of_x(in.x, 1), of_weight(in.weight, 0), of_state(state, 2), of_out(out, 1);

  const auto run_task = [&](float* workspace, const Jobs& jobs) {
    const auto row = [&](int index) { return workspace + (index * kBlockChannels); };
    std::fill(row(0), row(workspace_rows(spec)), 0.0F);
    std::array<float*, kMaxConvWidth> ring{};
    for (int i = 0; i < width; ++i) ring[i] = row(width + 1 + i);
    float* const result = row(workspace_rows(spec) - 1);

    std::int64_t staged = -1;  // The part whose weights are in the workspace.
    jobs.for_each([&](const Job& job, const Job& next) {
      const auto& [part, sequence] = job;
      const std::int64_t channel = part * kBlockChannels;
      const int count = std::min(static_cast<int>(spec.channels - channel), kBlockChannels);
      if (part != staged) {
        for (int i = 0; i < width; ++i)
          of_weight.read(address(in.weight, channel, i), row(i), count);
        if (in.bias) Channels(*in.bias, 0).read(address(*in.bias, channel), row(width), count);
        staged = part;
      }
      for (int i = 0; i < width - 1; ++i) {
        if (sequence.start_slot == kNoSlot) {
          std::fill_n(ring[i], count, 0.0F);
        } else {
          of_state.read(address(state, sequence.start_slot, i, channel), ring[i], count);
        }
      }
      for (int i = 0; next.sequence.start_slot != kNoSlot && i < width - 1; ++i) {
        prefetch_row(address(state, next.sequence.start_slot, i, next.part * kBlockChannels),
                     state.dtype, count);
      }
      for (std::int32_t token = sequence.first_token; token < sequence.end_token(); ++token) {
        if (token + kTokensAhead < step.tokens()) {
          prefetch_row(address(in.x, token + kTokensAhead, channel), in.x.dtype, count);
          prefetch_row(address(out, token + kTokensAhead, channel), out.dtype, count);
        }
        of_x.read(address(in.x, token, channel), ring[width - 1], count);
        convolve({.inputs = ring.data(),
                  .weights = row(0),
                  .stride = kBlockChannels,
                  .width = width,
                  .channels = count,
                  .silu = spec.activation == Activation::kSilu},
                 result);
        of_out.write(result, address(out, token, channel), count);
        std::rotate(ring.begin(), ring.begin() + 1, ring.begin() + width);
        const std::int64_t slot = step.slots[token];
        for (int i = 0; slot != kNoSlot && i < width - 1; ++i) {
          of_state.write(ring[i], address(state, slot, i, channel), count);
        }
      }
    });
  };
  const Parts parts{ceil_div(spec.channels, kBlockChannels),
                    std::min<std::int64_t>(spec.channels, kBlockChannels) * width};
  run_tasks(context, step, parts, out, std::cref(run_task));
}

}  // namespace octavo::cpu
