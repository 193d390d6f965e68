// The warpgroup that takes a block's tasks and loads them. It runs ahead of the consumers, into the
// next task too, so that they wait neither for the schedule nor for the block table.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/hopper/channel.h"

namespace octavo::cuda::hopper {

template <DType kType, HeadSize kHead, Storage kStorage>
class Producer {
  using Shared = Channel<kType, kHead, kStorage>;
  using Loader = typename Shared::Loader;  // NOLINT(readability-redundant-typename)
  using Slot = typename Shared::Slot;      // NOLINT(readability-redundant-typename)
  static constexpr int kKeys = Shared::kKeys;
  // A slot of FP8 is widened after this many later ones have been asked for.
  static constexpr int kLag = kHead.latent() ? 0 : Shared::kSlots / 2;

 public:
  OCTAVO_DEVICE explicit Producer(const AttendArguments& call) : call_(call) {}

  OCTAVO_DEVICE void run() {
    if (looks_up()) Shared::item(task_).take_first(call_);
    while (true) {
      ptx::sync_threads(kOwnGroup + kConsumers, kGroupThreads);
      const CurrentItem& item = Shared::item(task_);
      load(item);
      if (uniform(item.rows) == 0) return;
      task_.advance();
      if (looks_up()) Shared::item(task_).take_next(call_);
    }
  }

 private:
  OCTAVO_DEVICE static bool looks_up() { return uniform(index_in_group() / kLanes) == 0; }

  OCTAVO_DEVICE void load(const CurrentItem& item) {
    const Loader loader(call_, item);
    const int rows = uniform(item.rows);
    const int slots = rows == 0 ? 0 : uniform(Shared::slots_of(item));
    std::int32_t first = 0;
    std::int32_t entry = -1;
    if (slots > 0) {
      first = uniform(item.first_key(kKeys));
      entry = loader.entry_of(first);
      // The queries' place comes free last, so the first keys go before them.
      fill(loader, call_.k_cache, first, entry);
    }
    std::int32_t next_entry = slots > 0 ? loader.entry_of(first + kKeys) : -1;
    hand_over(item);
    OCTAVO_NO_UNROLL
    for (int slot = 1; slot < slots; ++slot) {
      const bool is_keys = slot % Loader::kSlotsPerTile == 0;
      if (is_keys) {
        first += kKeys;
        entry = next_entry;
        next_entry = loader.entry_of(first + kKeys);
      }
      fill(loader, is_keys ? call_.k_cache : call_.v_cache, first, entry);
    }
    if constexpr (kStorage != Storage::kPlain && kLag > 0) {
      ptx::wait_copies<0>();
      while (narrow_slots_ > 0) widen_oldest();
    }
  }

  OCTAVO_DEVICE void hand_over(const CurrentItem& item) const {
    Handover& handover = Shared::rest().task;
    const int row = index_in_group();
    handover.empty.wait(1 - task_.is_odd());
    copy_queries<kHead, kHead.hopper_rows()>(call_, item, round_up(item.rows, kGroupRows));
    handover.full.arrive_after_copies();
    if (item.rows != 0 && row < kHead.hopper_rows())
      Shared::rest().reaches[row] = item.reach(call_, row);
    handover.full.arrive();
  }

  OCTAVO_DEVICE void fill(const Loader& loader, const View& cache, std::int32_t first,
                          std::int32_t entry) {
    const Slot slot = next_.advance();
    Handover& handover = Shared::handover(slot);
    handover.empty.wait(1 - slot.parity());
    loader.copy(Shared::start(slot), cache, first, entry);
    if constexpr (kStorage != Storage::kPlain) {
      ptx::commit_copies();
      if (++narrow_slots_ <= kLag) return;
      ptx::wait_copies<kLag>();
      widen_oldest();
    } else {
      handover.full.arrive_after_copies();
    }
  }

  OCTAVO_DEVICE void widen_oldest() {
    const Slot slot = oldest_narrow_.advance();
    Loader::widen(Shared::start(slot), call_.step.spec.kv_format);
    ptx::fence_for_products();
    Shared::handover(slot).full.arrive();
    --narrow_slots_;
  }

  const AttendArguments& call_;
  typename Shared::Item task_;  // NOLINT(readability-redundant-typename)
  Slot next_;
  // The slots of FP8 that have been asked for and not yet widened.
  Slot oldest_narrow_;
  int narrow_slots_ = 0;
};

}  // namespace octavo::cuda::hopper
