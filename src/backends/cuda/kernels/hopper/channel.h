// The shared memory through which a block's producer hands tasks and tiles to its consumers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/cuda/kernels/loader.h"
#include "backends/cuda/ptx_hopper.h"

namespace octavo::cuda::hopper {

inline constexpr int kConsumerThreads = kConsumers * kGroupThreads;

/// The block's numbered barriers. Those for one warpgroup have its number added.
/// The consumers are the first warpgroups.
enum Barrier : std::uint8_t { kOwnGroup = 1, kBothConsumers = 4, kTurn = 5 };

/// For a value that is the same in all lanes. Told so, the compiler keeps it and all that follows
/// from it in the warp's uniform registers, from which wgmma takes its addresses.
template <class T>
OCTAVO_DEVICE T uniform(T value) {
  std::int32_t words[sizeof(T) / 4];
  static_assert(sizeof words == sizeof value);
  std::memcpy(words, &value, sizeof words);
  OCTAVO_UNROLL
  for (std::int32_t& word : words) word = ptx::shuffle(word, 0);
  std::memcpy(static_cast<void*>(&value), words, sizeof words);
  return value;
}

/// Counts the uses of `kCount` buffers that are used in turn.
template <int kCount>
class Cursor {
 public:
  [[nodiscard]] OCTAVO_DEVICE int index() const { return uses_ < kCount ? uses_ : uses_ - kCount; }
  /// Of the phase of the buffer's barriers that belongs to this use.
  [[nodiscard]] OCTAVO_DEVICE int parity() const { return uses_ < kCount ? 0 : 1; }

  /// The parity for a barrier that serves all of the buffers.
  [[nodiscard]] OCTAVO_DEVICE int is_odd() const { return uses_ & 1; }

  /// Returns the use that it leaves.
  OCTAVO_DEVICE Cursor advance() {
    const Cursor left = *this;
    uses_ = uses_ == (2 * kCount) - 1 ? 0 : uses_ + 1;
    return left;
  }

  OCTAVO_DEVICE void skip(int uses) { uses_ = (uses_ + uses) % (2 * kCount); }

 private:
  int uses_ = 0;
};

/// The producer waits until a buffer is empty and fills it. The consumers wait until it is full.
struct Handover {
  ptx::Mbarrier full;
  ptx::Mbarrier empty;  ///< Each warp of the consumers arrives once.
};

/// The queries come first, then a ring of slots for keys and values, and then Rest.
template <DType kType, HeadSize kHead, Storage kStorage>
struct Channel {
  static constexpr int kKeys = kHead.hopper_keys();
  static constexpr int kMostSlots = 12;
  /// The consumers may be two tasks behind the one that the producer looks up.
  static constexpr int kItems = 3;
  using Loader = TileLoader<kType, kHead, kStorage, kKeys>;

  struct Rest {
    CurrentItem items[kItems];
    /// Of an item and its queries. Once it is full, all slots of earlier tasks have been full too.
    Handover task;
    KeyRange reaches[kHead.hopper_rows()];  ///< Of the queries, with which they come and go.
    Handover slots[kMostSlots];
    Progress progress[kConsumerThreads / kLanes];  ///< Each warp goes at its own pace.
    /// For a latent, what the first consumer's threads tell the second's.
    Floats notes[2][kHead.latent() ? kGroupThreads : 1];
  };

  static constexpr int kQueryBytes = kHead.hopper_rows() * kHead.key * 2;
  static constexpr int kSlots = std::min<int>(
      (kHopperSharedBytes - kQueryBytes - sizeof(Rest)) / Loader::kSlotBytes, kMostSlots);
  static constexpr int kRestStart = kQueryBytes + (kSlots * Loader::kSlotBytes);
  static constexpr int kBytes = kRestStart + sizeof(Rest);
  using Slot = Cursor<kSlots>;
  using Item = Cursor<kItems>;

  OCTAVO_DEVICE static Rest& rest() {
    return *reinterpret_cast<Rest*>(ptx::shared_memory() + kRestStart);
  }
  OCTAVO_DEVICE static CurrentItem& item(Item task) { return rest().items[task.index()]; }
  OCTAVO_DEVICE static Handover& handover(Slot slot) { return rest().slots[slot.index()]; }
  OCTAVO_DEVICE static int start(Slot slot) {
    return kQueryBytes + (slot.index() * Loader::kSlotBytes);
  }

  /// All threads of the block call this.
  OCTAVO_DEVICE static void open() {
    const int own = ptx::thread_index();
    if (own <= kSlots) {
      // The producer's threads arrive twice for a task: for their writes, and for their copies.
      Handover& handover = own < kSlots ? rest().slots[own] : rest().task;
      handover.full.init(kGroupThreads * (own < kSlots ? 1 : 2));
      handover.empty.init(kConsumerThreads / kLanes);
    }
    ptx::sync_block();
  }

  OCTAVO_DEVICE static int slots_of(const CurrentItem& item) {
    if (item.keys.empty()) return 0;
    return ceil_div(item.keys.end - item.first_key(kKeys), kKeys) * Loader::kSlotsPerTile;
  }

  /// How many of the consumers work on a task.
  OCTAVO_DEVICE static int consumers_of(int rows) {
    return kHead.latent() || rows > kGroupRows ? kConsumers : 1;
  }
};

}  // namespace octavo::cuda::hopper
