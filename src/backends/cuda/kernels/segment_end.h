// Folds a warp's result for one segment into those that wait for it, and puts it on the worker's
// stack, among the partials or in the output.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/item.h"
#include "backends/cuda/kernels/row_state.h"

namespace octavo::cuda {

/// `Warp` says which rows and channels the warp's sums are. A thread's rows go in pairs, since two
/// rows share each four registers that one instruction moves.
template <class Warp>
class SegmentEnd {
  using Sums = typename Warp::Sums;  // NOLINT(readability-redundant-typename)
  static constexpr int kRows = Sums::kOwnRows;
  static constexpr int kQuads = Sums::kOwnColumns / 2;
  static constexpr int kQuadsAtOnce = kRows * Sums::kOwnColumns > 64 ? 8 : 16;

 public:
  /// What a thread keeps on one level of the stack.
  static constexpr int kStateFloats = kRows * (Sums::kOwnColumns + 2);

  OCTAVO_DEVICE SegmentEnd(const AttendArguments& call, const CurrentItem& item,
                           const Normalizers<kRows>& normalizers, Sums& sums)
      : call_(call), item_(item), totals_(normalizers), sums_(sums) {}

  OCTAVO_DEVICE void run(const Progress& progress) {
    OCTAVO_UNROLL
    for (auto& [max, sum] : totals_.at) {
      sum += ptx::shuffle_xor(sum, 1);
      sum += ptx::shuffle_xor(sum, 2);
      max = sum == 0 ? no_keys().max : max * item_.unit();
    }
    OCTAVO_UNROLL
    for (int pair = 0; pair < kRows / 2; ++pair) {
      const int first = Warp::first_row() + Sums::row_step(2 * pair);
      if (first >= item_.rows) continue;
      const int level = progress.waiting - progress.folds;
      OCTAVO_NO_UNROLL
      for (int above = progress.waiting; above > level; --above) fold_waiting(pair, above - 1);
      if (!progress.on_last_segment()) {
        push(pair, level);
        continue;
      }
      OCTAVO_UNROLL
      for (int row = 0; row < 2; ++row) {
        const int index = first + Sums::first_row() + Sums::row_step(row);
        if (index < item_.rows) put_out((2 * pair) + row, index);
      }
    }
  }

 private:
  // Each thread has floats of its own in the workspace, so it needs no barrier.
  [[nodiscard]] OCTAVO_DEVICE Floats* waiting(int pair, int level) const {
    const AttentionStep& step = call_.step;
    const int first_quad = ((ptx::block_index() * step.depth) + level) * (step.state_floats / 4);
    return reinterpret_cast<Floats*>(step.workspaces) +
           (((first_quad + (pair * (kQuads + 1))) * Warp::kThreads) + ptx::thread_index());
  }

  OCTAVO_DEVICE void push(int pair, int level) {
    Floats* const result = waiting(pair, level);
    const Normalizer* const totals = totals_.at + (2 * pair);
    ptx::store(result, Floats{{totals[0].max, totals[0].sum, totals[1].max, totals[1].sum}});
    OCTAVO_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      const float (&four)[4] = sums_.at[pair][quad];
      ptx::store(result + ((1 + quad) * Warp::kThreads),
                 Floats{{four[0], four[1], four[2], four[3]}});
    }
  }

  OCTAVO_DEVICE void fold_waiting(int pair, int level) {
    const Floats* const result = waiting(pair, level);
    Normalizer* const totals = totals_.at + (2 * pair);
    const auto [both] = ptx::load<Floats>(result);
    Normalizer earlier[2] = {{both[0], both[1]}, {both[2], both[3]}};
    const Blend blends[2] = {{earlier[0], totals[0]}, {earlier[1], totals[1]}};
    totals[0] = earlier[0];
    totals[1] = earlier[1];
    OCTAVO_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      // All loads at once would need more registers than are free.
      if (quad > 0 && quad % kQuadsAtOnce == 0) ptx::keep_order();
      const auto [at] = ptx::load<Floats>(result + ((1 + quad) * Warp::kThreads));
      float (&four)[4] = sums_.at[pair][quad];
      OCTAVO_UNROLL
      for (int i = 0; i < 4; ++i) four[i] = blends[i / 2](at[i], four[i]);
    }
  }

  // The thread's `row` is the task's row number `index`.
  OCTAVO_DEVICE void put_out(int row, int index) {
    const AttentionStep& step = call_.step;
    const Row place = item_.row(call_, index);
    const auto channels = static_cast<int>(call_.output.out.shape[2]);
    const int first = Warp::first_channel();
    // Calls `put(channel after the first, sum, next sum)` for the channels that the head has.
    const auto each_pair = [&](const auto& put) {
      OCTAVO_UNROLL
      for (int column = 0; column < Sums::kOwnColumns; column += 2) {
        const int further = Warp::channel_step(column);
        if (further < channels - first) put(further, sums_(row, column), sums_(row, column + 1));
      }
    };
    if (item_.runs == 1) {
      Ending(call_.output, item_.sequence.first_token + place.query, item_.kv_head, place.head,
             totals_.at[row], first == 0)
          .write(first, each_pair);
      return;
    }
    const std::int64_t partial =
        item_.first_partial + (((place.query * step.spec.q_heads) + place.head) * item_.runs);
    if (first == 0) step.partial_normalizers[partial] = totals_.at[row];
    float* const values = step.partial_values + (partial * channels) + first;
    each_pair([&](int further, float sum, float next) {
      ptx::store(values + further, Pair{{sum, next}});
    });
  }

  const AttendArguments& call_;
  const CurrentItem& item_;
  Normalizers<kRows> totals_;
  Sums& sums_;
};

}  // namespace octavo::cuda
