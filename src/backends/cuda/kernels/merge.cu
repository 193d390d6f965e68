// Joins results over disjoint keys: a split sequence's runs, and the parts of merge_states.

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/chunk.h"
#include "backends/cuda/kernels/owner.h"
#include "backends/cuda/kernels/row_state.h"
#include "backends/cuda/tiling.h"

namespace octavo::cuda {
namespace {

// A thread's four channels of a row's result over some keys.
struct Partial {
  // Takes in the result over the keys after its own. One without keys changes no bit.
  OCTAVO_DEVICE void fold(const Partial& later) {
    const Blend blend(total, later.total);
    OCTAVO_UNROLL
    for (int i = 0; i < 4; ++i) sums.at[i] = blend(sums.at[i], later.sums.at[i]);
  }

  Floats sums;
  Normalizer total;
};

// It may start while attention runs. What bind has written can be read at once, and the partials
// after the wait.
struct Finish {
  using Arguments = FinishArguments;
  static constexpr int kThreads = Arguments::kWarps * kLanes;
  static constexpr int kMinBlocks = 4;
  // A subtree of this many runs is loaded at once, and folded in registers.
  static constexpr int kManyRuns = 16;
  static constexpr int kFewRuns = 4;
  // Each thread has a stack of subtrees that wait. The first run need not start a subtree.
  static constexpr int kSharedBytes =
      kThreads * (FoldTree::most_waiting(kMaxRuns / kManyRuns) + 2) * sizeof(Partial);

  OCTAVO_DEVICE static void run(const Arguments& call) {
    const AttentionStep& step = call.step;
    ptx::let_next_kernel_start();
    const bool usable = is_usable(step.header, step.seal, call.output.rows);
    clear_padding(call, usable ? step.header->tokens : 0);
    const int pieces = ceil_div(static_cast<int>(step.spec.v_dim()), Arguments::kWarpChannels);
    const int count = usable ? static_cast<int>(step.header->totals.split_rows) * pieces : 0;
    for (int i = (ptx::block_index() * Arguments::kWarps) + warp_index(); i < count;
         i += ptx::block_count() * Arguments::kWarps)
      finish(call, i / pieces, (i % pieces * Arguments::kWarpChannels) + (4 * lane_index()));
    // Whatever waits for this kernel relies on attention having ended too.
    if (ptx::block_index() != 0) return;
    ptx::wait_for_earlier_kernels();
    if (usable && ptx::thread_index() == 0) step.header->tasks_taken = 0;
  }

  // The partials of one row. Its runs have one length, so they are leaves of the tree's upper
  // levels.
  struct Leaves {
    template <int kCount>
    [[nodiscard]] OCTAVO_DEVICE Partial subtree(int number) const {
      Partial leaves[kCount];
      OCTAVO_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const int run = (number * kCount) + i - first;
        leaves[i] = {.sums = {}, .total = no_keys()};
        if (run >= 0 && run < runs)
          leaves[i] = {ptx::load<Floats>(values + (run * channels)), normalizers[run]};
      }
      OCTAVO_UNROLL
      for (int span = 1; span < kCount; span *= 2) {
        OCTAVO_UNROLL
        for (int i = 0; i < kCount; i += 2 * span) leaves[i].fold(leaves[i + span]);
      }
      return leaves[0];
    }

    [[nodiscard]] OCTAVO_DEVICE Partial folded() const {
      const int last = first + runs - 1;
      if (first / kFewRuns == last / kFewRuns) return subtree<kFewRuns>(first / kFewRuns);
      auto* const stack = reinterpret_cast<Partial*>(ptx::shared_memory()) + ptx::thread_index();
      FoldTree tree(first / kManyRuns);
      for (int number = first / kManyRuns, waiting = 0;; ++number) {
        Partial result = subtree<kManyRuns>(number);
        const bool is_last = number == last / kManyRuns;
        OCTAVO_NO_UNROLL
        for (int folds = is_last ? waiting : tree.folds_before(number + 1); folds > 0; --folds) {
          Partial earlier = stack[--waiting * kThreads];
          earlier.fold(result);
          result = earlier;
        }
        if (is_last) return result;
        stack[waiting++ * kThreads] = result;
      }
    }

    const Normalizer* normalizers;
    const float* values;
    int channels;
    int first;  // The leaf of run 0.
    int runs;
  };

  OCTAVO_DEVICE static void finish(const Arguments& call, int split_row, int channel) {
    const AttentionStep& step = call.step;
    const Member& member = find_owner<&Member::first_split_row>(step.schedule.members,
                                                                step.header->sequences, split_row);
    const auto channels = static_cast<int>(step.spec.v_dim());
    if (channel >= channels) return;
    const int row = split_row - member.first_split_row;
    const std::int64_t first = member.first_partial + (row * member.runs);
    const Runs& cut = step.schedule.cohorts[member.sequence].runs;
    const Leaves leaves{.normalizers = step.partial_normalizers + first,
                        .values = step.partial_values + (first * channels) + channel,
                        .channels = channels,
                        .first = cut.segments.begin / cut.length,
                        .runs = member.runs};
    const auto heads = static_cast<int>(step.spec.q_heads);
    const int head = row % heads;
    const int token = step.sequences[member.sequence].first_token + (row / heads);
    ptx::wait_for_earlier_kernels();
    const Partial result = leaves.folded();
    Ending(call.output, token, head * static_cast<int>(step.spec.kv_heads) / heads, head,
           result.total, channel == 0)
        .write(channel, [&](const auto& put) {
          put(0, result.sums.at[0], result.sums.at[1]);
          put(2, result.sums.at[2], result.sums.at[3]);
        });
  }

  // Each lane looks at one of the block's tokens, and the whole block clears those that are
  // padding.
  OCTAVO_DEVICE static void clear_padding(const Arguments& call, int tokens) {
    const std::int64_t rows = call.output.out.shape[0];
    const std::int64_t blocks = ptx::block_count();
    for (std::int64_t first = ptx::block_index(); first < rows; first += kLanes * blocks) {
      const std::int64_t own = first + (lane_index() * blocks);
      std::uint32_t padding =
          ptx::ballot(own < rows && (own >= tokens || call.step.owners[own] < 0));
      for (std::int64_t token = first; padding != 0; padding >>= 1, token += blocks) {
        if ((padding & 1) != 0) clear(call.output, token);
      }
    }
  }

  OCTAVO_DEVICE static void clear(const Output& output, std::int64_t token) {
    const auto chunks = static_cast<int>(output.out.shape[2] / kChunkChannels);
    for (int i = ptx::thread_index(); i < output.out.shape[1] * chunks; i += kThreads) {
      Chunk{}.store(address(output.out, token, i / chunks), output.out.dtype, i % chunks);
      if (output.lse.rank != 0 && i % chunks == 0)
        float_at(output.lse, token, i / chunks) = -INFINITY;
    }
  }
};

// A thread takes a chunk of a row.
struct MergeParts {
  using Arguments = MergeArguments;
  static constexpr int kThreads = 256;
  static constexpr int kMinBlocks = 4;
  static constexpr int kSharedBytes = 0;

  OCTAVO_DEVICE static void run(const Arguments& call) {
    const std::int64_t heads = call.out.shape[1];
    const std::int64_t chunks = call.out.shape[2] / kChunkChannels;
    for (std::int64_t i = (std::int64_t{ptx::block_index()} * kThreads) + ptx::thread_index();
         i < call.out.shape[0] * heads * chunks; i += std::int64_t{ptx::block_count()} * kThreads)
      merge(call, i / chunks / heads, i / chunks % heads, static_cast<int>(i % chunks));
  }

  OCTAVO_DEVICE static void merge(const Arguments& call, std::int64_t token, std::int64_t head,
                                  int chunk) {
    const auto row_of = [&](const Arguments::Rows& rows) {
      return rows.data + (token * rows.strides[0]) + (head * rows.strides[1]);
    };
    float top = -INFINITY;
    for (int part = 0; part < call.parts; ++part)
      top = fmaxf(top, ptx::load<float>(row_of(call.lses[part])));
    float total = 0;
    Chunk sums{};
    for (int part = 0; part < call.parts; ++part) {
      const auto lse = ptx::load<float>(row_of(call.lses[part]));
      if (lse == -INFINITY) continue;
      const float weight = expf(lse - top);
      const Chunk values = Chunk::load(row_of(call.outs[part]), call.dtype, chunk);
      total += weight;
      OCTAVO_UNROLL
      for (int i = 0; i < kChunkChannels; ++i) sums.at[i] = fmaf(weight, values.at[i], sums.at[i]);
    }
    const float gain = total == 0 ? 0 : 1 / total;
    OCTAVO_UNROLL
    for (float& sum : sums.at) sum *= gain;
    sums.store(address(call.out, token, head), call.out.dtype, chunk);
    if (chunk == 0) float_at(call.lse, token, head) = top + logf(total);
  }
};

}  // namespace

Kernel kernel_for(const FinishArguments&) { return kernel_of<Finish>(); }
Kernel kernel_for(const MergeArguments&) { return kernel_of<MergeParts>(); }

}  // namespace octavo::cuda
