// Streams a task's keys and values through a ring in shared memory, for a block whose warps all
// both load and multiply.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/kernels/integer_loader.h"
#include "backends/cuda/kernels/loader.h"

namespace octavo::cuda {

/// It has the `kBytes` of shared memory from `kStart` on.
template <DType kType, HeadSize kHead, Storage kStorage, int kStart, int kBytes>
class Pipeline {
 public:
  static constexpr int kKeys = kHead.tile_keys();

  OCTAVO_DEVICE Pipeline(const AttendArguments& call, const CurrentItem& item)
      : call_(call),
        item_(item),
        first_key_(item.first_key(kKeys)),
        entry_(Loader(call, item).entry_of(first_key_)) {
    OCTAVO_UNROLL
    for (int slot = 0; slot < kSlots - 1; ++slot) load(slot, slot);
  }

  /// The next tile.
  [[nodiscard]] OCTAVO_DEVICE KeyRange tile() const { return {first_key_, first_key_ + kKeys}; }

  // Each waits for the block, and returns where the rows start. Those before them are gone then.

  OCTAVO_DEVICE int keys() { return take(0); }

  OCTAVO_DEVICE int values(int keys) {
    int start = keys;
    if constexpr (kHead.latent()) {
      ptx::sync_block();
    } else {
      start = take(1);
    }
    first_key_ += kKeys;
    return start;
  }

 private:
  static constexpr bool kIntegers = kStorage == Storage::kIntegers;
  using Loader = std::conditional_t<kIntegers, IntegerLoader<kType, kHead, kKeys>,
                                    TileLoader<kType, kHead, kStorage, kKeys>>;
  static constexpr int kSlots = std::min(kBytes / Loader::kSlotBytes, 6);
  static_assert(kSlots >= 3);

  [[nodiscard]] OCTAVO_DEVICE bool has_nibbles(int ahead) const {
    return ahead % Loader::kSlotsPerTile == 1 && call_.step.spec.kv_format == KvFormat::kK8V4;
  }

  // Fills `slot` with what comes `ahead` slots after the keys of tile().
  OCTAVO_DEVICE void load(int slot, int ahead) {
    const Loader loader(call_, item_);
    const View& cache = ahead % Loader::kSlotsPerTile == 0 ? call_.k_cache : call_.v_cache;
    const std::int32_t first = first_key_ + (ahead / Loader::kSlotsPerTile * kKeys);
    const int start = kStart + (slot * Loader::kSlotBytes);
    if (first < item_.keys.end) {
      if constexpr (kIntegers) {
        loader.copy(start, cache, first, entry_, has_nibbles(ahead));
      } else {
        loader.copy(start, cache, first, entry_);
      }
    }
    ptx::commit_copies();
    if ((ahead + 1) % Loader::kSlotsPerTile == 0) entry_ = loader.entry_of(first + kKeys);
  }

  // After the barrier, the slot before this one is free for the next load.
  OCTAVO_DEVICE int take(int place) {
    const int start = kStart + (slot_ * Loader::kSlotBytes);
    ptx::wait_copies<kSlots - 2>();
    if constexpr (kStorage == Storage::kFp8) Loader::widen(start, call_.step.spec.kv_format);
    if constexpr (kIntegers) Loader::widen(start, has_nibbles(place));
    ptx::sync_block();
    load(slot_ == 0 ? kSlots - 1 : slot_ - 1, place + kSlots - 1);
    slot_ = slot_ == kSlots - 1 ? 0 : slot_ + 1;
    return start;
  }

  const AttendArguments& call_;
  const CurrentItem& item_;
  std::int32_t first_key_;
  std::int32_t entry_;
  int slot_ = 0;
};

}  // namespace octavo::cuda
