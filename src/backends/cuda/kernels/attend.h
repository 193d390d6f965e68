// Paged attention for any GPU. Blocks stay resident and take the step's tasks as they come free, so
// the launch is the same for every batch, and decode and prefill share one kernel.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/pipeline.h"
#include "backends/cuda/kernels/products.h"
#include "backends/cuda/kernels/segment_end.h"
#include "backends/cuda/kernels/softmax.h"

namespace octavo::cuda {

/// A worker's shared memory. Two blocks, each with a CurrentItem besides, fit on an A100's
/// multiprocessor.
inline constexpr int kWorkerBytes = 80 << 10;

/// Carries out one task.
template <DType kType, HeadSize kHead, Storage kStorage, int kTileRows>
class Worker {
  using Warp = Products<kType, kHead, kTileRows>;
  using Stream = Pipeline<kType, kHead, kStorage, Warp::kBytes, kWorkerBytes - Warp::kBytes>;
  using Scores = typename Warp::Scores;  // NOLINT(readability-redundant-typename)
  using Sums = typename Warp::Sums;      // NOLINT(readability-redundant-typename)
  static constexpr int kRows = Scores::kOwnRows;
  static_assert(SegmentEnd<Warp>::kStateFloats <=
                thread_state_floats(kHead, kTileRows, Warp::kThreads));

 public:
  OCTAVO_DEVICE Worker(const AttendArguments& call, CurrentItem& item)
      : call_(call), item_(item), warp_(call, item), stream_(call, item) {}

  OCTAVO_DEVICE void run() {
    Progress& progress = item_.progress;
    while (true) {
      sums_ = {};
      normalizers_.clear();
      while (stream_.tile().begin < progress.end_key) attend();
      SegmentEnd<Warp>(call_, item_, normalizers_, sums_).run(progress);
      if (progress.on_last_segment()) break;
      ptx::sync_block();
      if (ptx::thread_index() == 0) progress.next_segment(item_.grid, item_.keys);
      ptx::sync_block();
    }
    // A task without keys has not waited for its queries.
    ptx::wait_copies<0>();
  }

 private:
  OCTAVO_DEVICE void attend() {
    const Softmax<Warp, kHead> softmax(call_, item_);
    const KeyRange tile = stream_.tile();
    const int keys = stream_.keys();
    const auto part = warp_.score(keys);
    const int values = stream_.values(keys);
    Scores scores = Warp::gather(part);
    softmax.make_logits(scores, tile);
    if (!item_.unmasked.covers(tile)) {
      const auto seen = softmax.seen(tile);
      softmax.mask(scores, seen);
      if (item_.hides_keys()) {
        Scrub<kType, kHead, Warp::kKeys>(values).clear(item_.spoiled);
        ptx::sync_block();
        softmax.each_spoiled_row(
            seen, [&](int row) { sums_.each(row, [](float& sum, int) { sum = NAN; }); });
      }
    }
    float rescale[kRows];
    softmax.weigh(scores, normalizers_, rescale);
    Weights<kType, Warp::kRows, Warp::kKeys> weights;
    weights.round(scores);
    // Deep in a long row the maxima seldom rise, and a factor of 1 would change no bit.
    bool changes = false;
    OCTAVO_UNROLL
    for (const float factor : rescale) changes |= factor != 1;
    if (ptx::ballot(changes) != 0) sums_.scale_rows(rescale);
    Warp::accumulate(weights, values, sums_);
  }

  const AttendArguments& call_;
  CurrentItem& item_;
  Warp warp_;
  Stream stream_;
  Sums sums_;
  Normalizers<kRows> normalizers_;
};

template <DType kType, HeadSize kHead, Storage kStorage>
struct AttendTasks {
  using Arguments = AttendArguments;
  static constexpr int kThreads = kGroupThreads;
  static constexpr int kMinBlocks = 2;
  static constexpr int kSharedBytes = kWorkerBytes + sizeof(CurrentItem);

  OCTAVO_DEVICE static void run(const Arguments& call) {
    CurrentItem& item = *reinterpret_cast<CurrentItem*>(ptx::shared_memory() + kWorkerBytes);
    if (warp_index() == 0) item.take_first(call);
    while (true) {
      ptx::sync_block();
      if (item.rows == 0) return;
      work(call, item);
      ptx::sync_block();
      if (warp_index() == 0) item.take_next(call);
    }
  }

  OCTAVO_DEVICE static void work(const Arguments& call, CurrentItem& item) {
    constexpr int kWideRows = kHead.wide_rows();
    const int rows = item.tile_rows;
    if (rows == kNarrowRows) {
      Worker<kType, kHead, kStorage, kNarrowRows>(call, item).run();
    } else if (rows == kMediumRows || kWideRows == kMediumRows) {
      Worker<kType, kHead, kStorage, kMediumRows>(call, item).run();
    } else {
      Worker<kType, kHead, kStorage, kWideRows>(call, item).run();
    }
  }
};

template <int kKeyChannels>
Kernel attend_kernel(const AttentionLayer& spec) {
  // Rotated rows can leave float16's range, so they are multiplied as bfloat16 for either dtype.
  if constexpr (constexpr HeadSize kHead = compiled_size(kKeyChannels); !kHead.latent()) {
    if (spec.format().rotated)
      return kernel_of<AttendTasks<DType::kBFloat16, kHead, Storage::kIntegers>>();
  }
  return attention_kernel_of<AttendTasks, kKeyChannels>(spec);
}

}  // namespace octavo::cuda
