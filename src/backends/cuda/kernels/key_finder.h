// Finds a tile's keys in the cache. A warp moves its own keys, and each lane finds one of them.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/item.h"
#include "backends/cuda/kernels/shared_rows.h"

namespace octavo::cuda {

template <HeadSize kHead, Storage kStorage, int kKeys>
class KeyFinder {
 public:
  static constexpr int kWarpKeys = kKeys / (kGroupThreads / kLanes);

  OCTAVO_DEVICE KeyFinder(const AttendArguments& call, const CurrentItem& item)
      : call_(call), item_(item) {}

  /// The page or slot of the lane's key in the tile from `first` on, or -1. Ask for it a tile
  /// early, so that no copy waits for the table.
  [[nodiscard]] OCTAVO_DEVICE std::int32_t entry_of(std::int32_t first) const {
    const std::int32_t key = own_key(first);
    if (key < item_.keys.begin || key >= item_.keys.end) return -1;
    return item_.entries[is_listed() ? key : key / call_.block_size];
  }

  /// The address of that key's row. It is negative, and stays so along the row, if the key is not
  /// to be read: so one shuffle tells both.
  [[nodiscard]] OCTAVO_DEVICE std::intptr_t place_of(const View& cache, std::int32_t first,
                                                     std::int32_t entry) const {
    return entry < 0 ? -kLineBytes * kLanes
                     : address_of(cache, call_.listed.extra_cache, own_key(first), entry);
  }

  /// The same for the scales of a record.
  [[nodiscard]] OCTAVO_DEVICE std::intptr_t scales_place_of(std::int32_t first,
                                                            std::int32_t entry) const {
    return entry < 0 ? -kLineBytes
                     : address_of(call_.v_cache, call_.listed.extra_scales, own_key(first), entry);
  }

  /// The first row of the tile that the thread copies, where `lanes` lanes share a row.
  OCTAVO_DEVICE static int first_row(int lanes) {
    const int thread = index_in_group();
    return (thread / kLanes * kWarpKeys) + (thread % kLanes / lanes);
  }

 protected:
  [[nodiscard]] OCTAVO_DEVICE const AttendArguments& call() const { return call_; }

 private:
  static constexpr int kElementBytes = kStorage == Storage::kPlain ? 2 : 1;

  OCTAVO_DEVICE static std::int32_t own_key(std::int32_t first) {
    const int thread = index_in_group();
    return first + (thread / kLanes * kWarpKeys) + (thread % kWarpKeys);
  }

  [[nodiscard]] OCTAVO_DEVICE bool is_listed() const { return call_.step.list_room > 0; }

  [[nodiscard]] OCTAVO_DEVICE std::intptr_t address_of(const View& cache, const View& extra,
                                                       std::int32_t key, std::int32_t entry) const {
    const ListedKeys& listed = call_.listed;
    if (!kHead.latent() || entry < listed.first_extra_slot)
      return reinterpret_cast<std::intptr_t>(cache.data) + offset_in(cache, key, entry);
    const std::int32_t slot = entry - listed.first_extra_slot;
    const std::int32_t page = slot / listed.extra_block_size;
    const std::int32_t row = slot - (page * listed.extra_block_size.value);
    return reinterpret_cast<std::intptr_t>(extra.data) +
           (((page * extra.strides[0]) + (row * extra.strides[1])) * kElementBytes);
  }

  // In bytes from the start of the cache.
  [[nodiscard]] OCTAVO_DEVICE std::int64_t offset_in(const View& cache, std::int32_t key,
                                                     std::int32_t entry) const {
    const std::int32_t place = is_listed() ? entry : key;
    const std::int32_t column = place / call_.block_size;
    const std::int32_t row = place - (column * call_.block_size.value);
    return (((is_listed() ? column : entry) * cache.strides[0]) + (row * cache.strides[1]) +
            (item_.kv_head * cache.strides[2])) *
           kElementBytes;
  }

  const AttendArguments& call_;
  const CurrentItem& item_;
};

}  // namespace octavo::cuda
