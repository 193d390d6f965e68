// What each kernel of the recurrent layers takes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime.h"
#include "backends/cuda/step.h"

namespace octavo::cuda {

/// A warp holds all the keys of its part of a state in registers, and a thread all of its taps.
inline constexpr int kMaxStateKeys = 256;
inline constexpr int kMaxTaps = 16;

struct RecurrentScheduleArguments {
  RecurrentStep step;
};

/// An array of float32, bfloat16 or float16, with all that its addresses need worked out.
template <class Byte>
struct FloatArray {
  template <class Void>
  FloatArray(const BasicView<Void>& view)
      : data(static_cast<Byte*>(view.data)), dtype(view.dtype), element_bytes(dtype_size(dtype)) {
    for (int axis = 0; axis < view.rank; ++axis) {
      // No token or slot lies further.
      shape[axis] = static_cast<std::int32_t>(std::min(view.shape[axis], kMaxStateSlots));
      if (shape[axis] > 1) strides[axis] = view.strides[axis] * element_bytes;
    }
  }

  [[nodiscard]] OCTAVO_PORTABLE Byte* at(int i, int j = 0, int k = 0) const {
    return data + (i * strides[0]) + (j * strides[1]) + (k * strides[2]);
  }

  Byte* data = nullptr;  ///< Null if the array was not given.
  DType dtype = DType::kFloat32;
  std::int32_t element_bytes = 0;
  std::int32_t shape[kMaxRank] = {};
  std::int64_t strides[kMaxRank] = {};  ///< In bytes.
};

using FloatInput = FloatArray<const std::byte>;
using FloatOutput = FloatArray<std::byte>;

/// What every kernel that runs a step takes. A job is one part of the state through one piece.
struct RecurrentJobs {
  RecurrentStep step;
  std::int32_t parts;
  FloatOutput state;
  FloatOutput out;  ///< [tokens, heads, dim]
};

enum class ScanRule : std::uint8_t {
  kMamba2,
  kDelta,
  kChannelDelta,  ///< The gated delta rule with a decay for each key channel.
};

/// As Scan has them.
struct ScanArguments {
  /// A part is this many values of one head: they evolve apart from the others.
  static constexpr int kValues = 32;

  RecurrentJobs jobs;
  ScanRule rule;
  FloatInput query;
  FloatInput key;
  FloatInput value;
  FloatInput rate;
  FloatInput log_decay;
  FloatInput skip;
  float scale;
  bool normalize;
};

struct ConvolutionArguments {
  /// A part is this many channels. Only a sequence's first piece reaches back into its state.
  static constexpr int kChannels = 256;
  static constexpr int kTokens = kMaxTaps;

  RecurrentJobs jobs;
  FloatInput x;
  FloatInput weight;
  FloatInput bias;
  bool silu;
};

Kernel kernel_for(const RecurrentScheduleArguments& arguments);
Kernel scan_kernel(std::int64_t keys, ScanRule rule);
Kernel convolution_kernel(std::int64_t taps);

inline Kernel kernel_for(const ScanArguments& call) {
  return scan_kernel(call.key.shape[2], call.rule);
}
inline Kernel kernel_for(const ConvolutionArguments& call) {
  return convolution_kernel(call.weight.shape[1]);
}

}  // namespace octavo::cuda
