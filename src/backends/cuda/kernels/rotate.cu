// Rotates queries before attention over an integer cache, and its output back afterwards. The
// attention kernel has no registers to spare for that. A block takes a token, and a warp a head.

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/rotation.h"

namespace octavo::cuda {
namespace {

struct RotateRows {
  using Arguments = RotateArguments;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSharedBytes = 0;

  OCTAVO_DEVICE static void run(const Arguments& call) {
    const DeviceStep& step = call.step;
    const int tokens = is_usable(step.header, step.seal, call.rows) ? step.header->tokens : 0;
    const auto channels = static_cast<int>(call.from.shape[2]);
    for (int token = ptx::block_index(); token < tokens; token += ptx::block_count()) {
      if (step.owners[token] < 0) continue;
      for (int head = warp_index(); head < call.from.shape[1]; head += kThreads / kLanes) {
        for (int start = 0; start < channels; start += RowPiece::kChannels) {
          RowPiece piece(address(call.from, token, head), call.from.dtype, start, channels);
          if (!call.back) piece.flip_signs(1);
          piece.hadamard();
          if (call.back) piece.flip_signs(1);
          OCTAVO_UNROLL
          for (float& value : piece.values.at) value += 0.0F;  // An output of -0 is written as 0.
          piece.store(address(call.to, token, head), call.to.dtype);
        }
      }
    }
  }
};

}  // namespace

Kernel kernel_for(const RotateArguments&) { return kernel_of<RotateRows>(); }

}  // namespace octavo::cuda
