// A warpgroup that multiplies. It carries out its part of one task.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/hopper/products.h"
#include "backends/cuda/kernels/segment_end.h"
#include "backends/cuda/kernels/softmax.h"

namespace octavo::cuda::hopper {

template <DType kType, HeadSize kHead, Storage kStorage>
class Consumer {
  using Shared = Channel<kType, kHead, kStorage>;
  using Warp = Products<kType, kHead>;
  using Slot = typename Shared::Slot;    // NOLINT(readability-redundant-typename)
  using Scores = typename Warp::Scores;  // NOLINT(readability-redundant-typename)
  using Keys = KeySet<Warp::kKeys>;
  static constexpr int kKeys = Warp::kKeys;
  static constexpr int kRows = Scores::kOwnRows;
  using Factors = float[kRows];
  static_assert(SegmentEnd<Warp>::kStateFloats <=
                thread_state_floats(kHead, kHead.hopper_rows(), Warp::kThreads));

 public:
  /// The sums of larger heads leave no register for taking turns.
  static constexpr bool kTakesTurns = kHead.key <= 128;

  /// `next` is the first of the task's slots, and is left after the last.
  OCTAVO_DEVICE Consumer(const AttendArguments& call, CurrentItem& item, int rows, int group,
                         Slot& next)
      : call_(call),
        item_(item),
        softmax_(call, item),
        group_(group),
        alone_(Shared::consumers_of(rows) == 1),
        releases_(lane_index() < (alone_ ? kConsumers : 1)),
        has_rows_(uniform(Warp::first_row()) < rows),
        next_(next),
        first_key_(uniform(item.first_key(kKeys))),
        end_key_(uniform(item.keys.end)),
        unmasked_(uniform(item.unmasked)),
        segment_end_(uniform(item.progress.end_key)) {
    if (lane_index() == 0) progress() = item.progress;
    ptx::sync_warp();
  }

  OCTAVO_DEVICE void run() {
    normalizers_.clear();
    const bool has_keys = first_key_ < end_key_;
    if (!has_keys || (kHead.latent() && group_ != 0)) release_queries();
    if (has_keys) {
      if constexpr (kHead.latent()) {
        attend_to_latents();
      } else {
        attend();
      }
    }
    SegmentEnd<Warp>(call_, item_, normalizers_, sums_).run(progress());
  }

  /// The producer may then hand over the next task.
  OCTAVO_DEVICE static void release_queries() {
    ptx::sync_warp();
    if (lane_index() == 0) Shared::rest().task.empty.arrive();
  }

 private:
  OCTAVO_DEVICE static Progress& progress() { return Shared::rest().progress[warp_index()]; }

  [[nodiscard]] OCTAVO_DEVICE KeyRange tile() const { return {first_key_, first_key_ + kKeys}; }
  [[nodiscard]] OCTAVO_DEVICE bool on_last_tile() const { return tile().end >= end_key_; }

  [[nodiscard]] OCTAVO_DEVICE bool has_mask() const { return !unmasked_.covers(tile()); }

  OCTAVO_DEVICE Slot take_slot() {
    const Slot slot = next_.advance();
    Shared::handover(slot).full.wait(slot.parity());
    if constexpr (kStorage == Storage::kPlain) ptx::fence_for_products();
    return slot;
  }

  // A consumer that works alone releases a slot for the other one too.
  OCTAVO_DEVICE void release(Slot slot) const {
    if (releases_) Shared::handover(slot).empty.arrive();
  }

  // The tensor cores multiply one tile's weights with its values while the warps turn the next
  // tile's scores into weights. Two consumers take turns to start their products.
  OCTAVO_DEVICE void attend() {
    weigh_first(take_slot());
    while (true) {
      const Slot values = take_slot();
      Factors spoils = {1, 1};
      if (scrub(Shared::start(values), spoils)) sums_.scale_rows(spoils);
      if (on_last_tile()) return accumulate_last(values);
      first_key_ += kKeys;
      const Keys seen = keys_seen();
      const Slot keys = take_slot();
      Scores scores;
      if (kTakesTurns && !alone_) ptx::sync_threads(kTurn + group_, kConsumerThreads);
      Warp::score(group_, Shared::start(keys), scores);
      Warp::accumulate(group_, weights_, Shared::start(values), sums_);
      if (kTakesTurns && !alone_) ptx::signal_threads(kTurn + 1 - group_, kConsumerThreads);

      const bool begins_segment = first_key_ == segment_end_;
      const Normalizers<kRows> before = normalizers_;
      if (begins_segment) normalizers_.clear();
      weigh<1>(keys, scores, seen);
      Warp::template wait<0>(sums_);
      release(values);
      weights_.round(scores);
      if (begins_segment) {
        end_segment(before);
      } else {
        sums_.scale_rows(rescale_);
      }
    }
  }

  // Shared memory holds only two tiles of latents, so each is released before the next is taken.
  // The first consumer makes the weights for both.
  OCTAVO_DEVICE void attend_to_latents() {
    while (true) {
      const Slot slot = take_slot();
      if (group_ == 0) {
        weigh_first(slot);
        scrub(Shared::start(slot), rescale_);
      }
      share_weights(Shared::start(slot));
      sums_.scale_rows(rescale_);
      accumulate_last(slot);
      if (on_last_tile()) return;
      first_key_ += kKeys;
      if (first_key_ != segment_end_) continue;
      end_segment(normalizers_);
      normalizers_.clear();
    }
  }

  // Only for a tile with a mask.
  [[nodiscard]] OCTAVO_DEVICE Keys keys_seen() const {
    if (!has_mask()) return {};
    return softmax_.seen(tile(), Shared::rest().reaches[softmax_.lane_row_index()]);
  }

  // Waits for the scores, with kPending later groups of products still running.
  template <int kPending>
  OCTAVO_DEVICE void weigh(Slot keys, Scores& scores, const Keys& seen) {
    const bool is_masked = has_mask();
    const bool is_last = on_last_tile();
    Warp::template wait<kPending>(scores);
    if constexpr (!kHead.latent()) release(keys);
    if (is_last) release_queries();
    rescale_[0] = rescale_[1] = 0;
    if (!has_rows_) return;
    softmax_.make_logits(scores, tile());
    if (is_masked) softmax_.mask(scores, seen);
    softmax_.weigh(scores, normalizers_, rescale_);
  }

  // These two run with no other product beside them.

  OCTAVO_DEVICE void weigh_first(Slot keys) {
    const Keys seen = keys_seen();
    Scores scores;
    Warp::score(group_, Shared::start(keys), scores);
    weigh<0>(keys, scores, seen);
    weights_.round(scores);
  }

  OCTAVO_DEVICE void accumulate_last(Slot values) {
    Warp::accumulate(group_, weights_, Shared::start(values), sums_);
    Warp::template wait<0>(sums_);
    release(values);
  }

  OCTAVO_DEVICE void end_segment(const Normalizers<kRows>& normalizers) {
    SegmentEnd<Warp>(call_, item_, normalizers, sums_).run(progress());
    ptx::sync_warp();
    if (lane_index() == 0) progress().next_segment(item_.grid, item_.keys);
    ptx::sync_warp();
    segment_end_ = uniform(progress().end_key);
    sums_ = {};
  }

  // Each consumer searches the values by itself, and they wait for each other only if one of the
  // values is not finite. It returns whether one is; the rows that see it get a factor of NaN.
  OCTAVO_DEVICE bool scrub(int values, Factors& factors) {
    if (!has_mask() || uniform(int{item_.hides_keys()}) == 0) return false;
    const Scrub<kType, kHead, kKeys> tile_values(values);
    constexpr int kStep = decltype(tile_values)::kStepKeys;
    bool found = false;
    OCTAVO_NO_UNROLL
    for (int first = 0; first < kKeys && first_key_ + first < end_key_; first += kStep) {
      if (!unmasked_.covers({first_key_ + first, first_key_ + first + kStep}))
        found |= tile_values.finds(first);
    }
    if (!ptx::any_thread(kOwnGroup + group_, kGroupThreads, found)) return false;
    const bool is_shared = !alone_ && !kHead.latent();
    const int barrier = is_shared ? kBothConsumers : kOwnGroup + group_;
    const int threads = is_shared ? kConsumerThreads : kGroupThreads;
    if (is_shared) ptx::sync_threads(barrier, threads);
    if (group_ == 0) tile_values.clear(item_.spoiled);
    ptx::fence_for_products();
    ptx::sync_threads(barrier, threads);
    softmax_.each_spoiled_row(softmax_.seen(tile()), [&](int row) { factors[row] = NAN; });
    return true;
  }

  // Each thread of the second consumer becomes a copy of its twin in the first. The weights pass
  // through the tile's last strip, which holds the rope and has been used up by the scores.
  OCTAVO_DEVICE void share_weights(int tile_start) {
    const int thread = index_in_group();
    auto* const words =
        reinterpret_cast<Words*>(ptx::shared_memory() + tile_start + (kKeys * kLatent * 2)) +
        thread;
    auto& notes = Shared::rest().notes;
    auto& [upper, lower] = normalizers_.at;
    ptx::sync_threads(kBothConsumers, kConsumerThreads);
    if (group_ == 0) {
      OCTAVO_UNROLL
      for (int step = 0; step < kKeys / 16; ++step) {
        const auto& four = weights_.at[step][0];
        ptx::store(words + (step * kGroupThreads), Words{{four[0], four[1], four[2], four[3]}});
      }
      notes[0][thread] = {{upper.max, upper.sum, lower.max, lower.sum}};
      notes[1][thread] = {{rescale_[0], rescale_[1]}};
      ptx::signal_threads(kTurn, kConsumerThreads);
      return;
    }
    ptx::sync_threads(kTurn, kConsumerThreads);
    OCTAVO_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      const auto [four] = ptx::load<Words>(words + (step * kGroupThreads));
      OCTAVO_UNROLL
      for (int i = 0; i < 4; ++i) weights_.at[step][0][i] = four[i];
    }
    const auto [totals] = notes[0][thread];
    const auto [factors] = notes[1][thread];
    normalizers_ = {{{totals[0], totals[1]}, {totals[2], totals[3]}}};
    rescale_[0] = factors[0];
    rescale_[1] = factors[1];
  }

  const AttendArguments& call_;
  CurrentItem& item_;
  Softmax<Warp, kHead> softmax_;
  int group_;
  bool alone_;
  bool releases_;
  bool has_rows_;  // Otherwise the warp only takes part in the products.
  Slot& next_;
  std::int32_t first_key_;  // Of the current tile.
  std::int32_t end_key_;
  KeyRange unmasked_;
  std::int32_t segment_end_;
  Normalizers<kRows> normalizers_;
  Factors rescale_ = {};
  typename Warp::Rounded weights_;  // NOLINT(readability-redundant-typename)
  typename Warp::Sums sums_ = {};   // NOLINT(readability-redundant-typename)
};

}  // namespace octavo::cuda::hopper
