// Q K^T and P V for one consumer, with wgmma. Each starts a group of products, and does not wait.
//
// A consumer has 64 rows of its own. For a latent, both have the same rows, and half of the
// channels each.
#pragma once

#include <algorithm>

#include "backends/cuda/kernels/fragments.h"
#include "backends/cuda/kernels/hopper/channel.h"

namespace octavo::cuda::hopper {

template <DType kType, HeadSize kHead>
class Products {
  static constexpr int kChannels = kHead.latent() ? kHead.value / kConsumers : kHead.value;

 public:
  static constexpr int kThreads = kConsumerThreads;
  static constexpr int kKeys = kHead.hopper_keys();
  static constexpr int kRows = 16;
  using Scores = Fragments<kRows, kKeys>;
  using Sums = Fragments<kRows, kChannels>;
  using Rounded = Weights<kType, kRows, kKeys>;

  OCTAVO_DEVICE static int first_row() { return warp_index() * kRows % kHead.hopper_rows(); }

  /// Which channels the columns of a thread's sums are.
  OCTAVO_DEVICE static int first_channel() {
    return (kHead.latent() ? ptx::thread_index() / kGroupThreads * kChannels : 0) +
           Sums::first_column();
  }
  OCTAVO_DEVICE static constexpr int channel_step(int column) { return Sums::column_step(column); }

  OCTAVO_DEVICE static void score(int group, int keys, Scores& scores) {
    constexpr int kQueryStripBytes = SharedRows<kHead.hopper_rows()>::kStripBytes;
    constexpr int kLineSteps = kLineBytes / kStepBytes;
    const ptx::SharedMatrix queries(ptx::shared_memory() + (group * kGroupRows * kLineBytes),
                                    kQueryStripBytes);
    const ptx::SharedMatrix tile(ptx::shared_memory() + keys, kStripBytes);
    ptx::begin_products();
    ptx::group_mma<kType, kKeys, false>(scores.at[0], queries, tile);
    OCTAVO_UNROLL
    for (int step = 1; step < kHead.key / 16; ++step) {
      const int strip = step / kLineSteps;
      const int in_line = step % kLineSteps * kStepBytes;
      ptx::group_mma<kType, kKeys, true>(scores.at[0],
                                         queries.further((strip * kQueryStripBytes) + in_line),
                                         tile.further((strip * kStripBytes) + in_line));
    }
    ptx::commit_products();
  }

  OCTAVO_DEVICE static void accumulate(int group, Rounded& weights, int values, Sums& sums) {
    constexpr int kColumns = std::min(+kChannels, 128);
    const int own = kHead.latent() ? group * strip_of(kChannels) : 0;
    const ptx::SharedMatrix tile(ptx::shared_memory() + values + own, kStripBytes);
    pin(weights.at);
    pin(sums.at);
    ptx::begin_products();
    OCTAVO_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      OCTAVO_UNROLL
      for (int first = 0; first < kChannels; first += kColumns) {
        ptx::group_mma<kType, kColumns>(sums.at[0] + (first / 8), weights.at[step][0],
                                        tile.further(strip_of(first) + (step * 16 * kLineBytes)));
      }
    }
    ptx::commit_products();
  }

  /// Waits for all but the newest groups. `results` are those of the last group waited for.
  template <int kPending, class Results>
  OCTAVO_DEVICE static void wait(Results& results) {
    ptx::wait_products<kPending>();
    pin(results.at);
  }

 private:
  static constexpr int kStripBytes = SharedRows<kKeys>::kStripBytes;
  static constexpr int kStepBytes = 2 * kChunkBytes;  // The 16 channels of one instruction.

  OCTAVO_DEVICE static constexpr int strip_of(int channel) {
    return channel / kChunkChannels / kLineChunks * kStripBytes;
  }

  template <class T, int kBlocks, int kQuads>
  OCTAVO_DEVICE static void pin(T (&registers)[kBlocks][kQuads][4]) {
    OCTAVO_UNROLL
    for (int i = 0; i < kBlocks * kQuads * 4; ++i)
      ptx::pin(registers[i / 4 / kQuads][i / 4 % kQuads][i % 4]);
  }
};

}  // namespace octavo::cuda::hopper
