// A block turns a token's positions into slots. Padding leaves no gap, and so changes no bit.

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/team.h"

namespace octavo::cuda {
namespace {

// Each round of the scan waits for two loads in turn, so there are few rounds.
struct List : TeamBody<ListArguments, 1024> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const AttentionStep& step = call.step;
    ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    if (!is_usable(step.header, step.seal, call.rows)) return;
    for (int token = ptx::block_index(); token < step.header->tokens; token += ptx::block_count()) {
      if (const std::int32_t owner = step.owners[token]; owner >= 0) write(call, owner, token);
    }
  }

  OCTAVO_DEVICE static void write(const Arguments& call, std::int32_t owner, std::int32_t token) {
    // A bad entry counts for more than a whole list of good ones.
    constexpr std::int32_t kBad = kMaxTopk + 1;
    const AttentionStep& step = call.step;
    const Shard& shard = step.spec.shard;
    const auto block_size = static_cast<std::int32_t>(step.spec.block_size);
    const std::int32_t kv_len = step.sequences[owner].lengths.kv_len;
    std::int32_t slot = -1;
    const std::int32_t length = Threads::scan(
        call.indices.shape[1],
        [&](std::int64_t column) {
          const std::int64_t position = integer_at(call.indices, token, column);
          slot = -1;
          if (position < 0 || (position < kv_len && !shard.owns(position))) return 0;
          if (position < kv_len) {
            const auto key = static_cast<std::int32_t>(shard.local(position));
            const std::int32_t page = step.pages[(owner * step.columns) + (key / block_size)];
            if (page >= 0) slot = (page * block_size) + (key % block_size);
          }
          if (slot >= 0) return 1;
          report(step.header, {Fault::kIndex, token, position, kv_len, column});
          return kBad;
        },
        [&](std::int64_t, std::int32_t before) {
          if (slot >= 0 && before < kBad) step.lists[(token * step.spec.topk) + before] = slot;
        });
    if (ptx::thread_index() == 0) step.list_lengths[token] = length < kBad ? length : 0;
  }
};

}  // namespace

Kernel kernel_for(const ListArguments&) { return kernel_of<List>(); }

}  // namespace octavo::cuda
