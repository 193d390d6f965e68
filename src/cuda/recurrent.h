// The CUDA back end of the recurrent layers. All that the host can see has been validated.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "core/scratch.h"
#include "cuda/claims.h"
#include "cuda/fault.h"
#include "cuda/runtime.h"
#include "octavo/recurrent.h"

namespace octavo::cuda {

/// A warp holds all the keys of its part of a state in registers, and a thread all of its taps.
inline constexpr int kMaxStateKeys = 256;
inline constexpr int kMaxTaps = 16;

/// A bound step, as it lies in device memory.
struct RecurrentStep {
  // What stands in place of a slot.
  static constexpr std::int32_t kNoSlot = -1;
  static constexpr std::int32_t kPadding = -2;
  static constexpr std::int32_t kContinued = -3;

  struct Header {
    Seal seal;
    std::int32_t tokens = 0;
    std::int32_t pieces = 0;
  };

  /// Tokens of one live sequence, which a block takes in order.
  struct alignas(16) Piece {
    std::int32_t first_token;
    std::int32_t end_token;
    std::int32_t start_slot;  ///< kNoSlot to start from zeros; kContinued after the first piece.
    std::int32_t overwriter;  ///< The token that saves to the slot its sequence reads, or -1.
  };

  /// What bind knows of a sequence while it works.
  struct Sequence {
    Piece whole;
    std::int32_t slot;  ///< Negative for padding.
    std::int32_t first_piece = 0;
    bool faulty = false;
    bool clashes = false;
  };

  /// Lays the parts out without touching them. Over null, it only measures them.
  RecurrentStep(Carver carver, std::uint64_t plan_hash, const RecurrentLimits& limits,
                std::int32_t most_in_piece);

  std::uint64_t plan;
  std::int32_t num_slots;
  std::int32_t max_tokens;
  std::int32_t workers;
  std::int32_t piece_tokens;
  std::int32_t max_pieces;
  Header* header;
  Piece* pieces;
  std::int32_t* saves;  ///< Where the state after each token goes: a slot, kNoSlot or kPadding.

  // Only bind uses the rest.
  Sequence* sequences;
  std::int32_t* owners;  ///< Each token's sequence.
  Claims claims;

  std::size_t bytes;
};

/// A batch on the device. An array that it lacks has rank 0.
struct RecurrentBindArguments {
  RecurrentStep step;
  std::int32_t num_seqs;
  bool all_have_state;
  View query_lens;
  View state_slots;
  View has_state;
  View save_slots;
  View parents;
};

/// An array of float32, bfloat16 or float16, with all that its addresses need worked out.
template <class Byte>
struct FloatArray {
  FloatArray() = default;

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

/// Either layer whose state maps keys to values. Mamba2's query, key and value are C, B and x.
struct ScanArguments {
  /// A part is this many values of one head: they evolve apart from the others.
  static constexpr int kValues = 32;

  RecurrentJobs jobs;
  bool delta;
  FloatInput query;
  FloatInput key;
  FloatInput value;
  FloatInput rate;       ///< beta or dt.
  FloatInput log_decay;  ///< g, or A with a stride of 0 over the tokens.
  FloatInput skip = {};  ///< D
  float scale = 1;
  bool normalize = false;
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

Kernel kernel_for(const RecurrentBindArguments& arguments);
Kernel scan_kernel(std::int64_t keys, bool delta);
Kernel convolution_kernel(std::int64_t taps);

inline Kernel kernel_for(const ScanArguments& call) {
  return scan_kernel(call.key.shape[2], call.delta);
}
inline Kernel kernel_for(const ConvolutionArguments& call) {
  return convolution_kernel(call.weight.shape[1]);
}

/// Checks that the device can run a plan, and returns its limits with max_threads filled in.
template <class Spec>
RecurrentLimits resolve(const Check& check, const Spec& spec, RecurrentLimits limits);

/// A scan's tokens each need the one before, so its sequences stay whole.
template <class Spec>
inline constexpr std::int32_t kPieceTokens = kMaxTokens;
template <>
inline constexpr std::int32_t kPieceTokens<Conv1dSpec> = ConvolutionArguments::kTokens;

void bind(Queue& queue, const RecurrentStep& step, const Batch& batch);

void run(const Queue& queue, const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step);
void run(const Queue& queue, const Mamba2Spec& spec, const Mamba2Spec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step);
void run(const Queue& queue, const Conv1dSpec& spec, const Conv1dSpec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step);

}  // namespace octavo::cuda
