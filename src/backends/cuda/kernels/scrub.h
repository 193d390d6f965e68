// A row that does not see a key still multiplies its value by 0. So a value that is not finite is
// taken out of a tile with a mask, and the rows that do see it are made NaN afterwards.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/kernels/shared_rows.h"
#include "backends/cuda/tiling.h"

namespace octavo::cuda {

/// Some of a tile's keys.
template <int kKeys>
struct KeySet {
  static constexpr int kPartKeys = std::min(+kKeys, 64);
  static constexpr int kParts = kKeys / kPartKeys;

  /// From a flag for each key. The whole warp calls this.
  OCTAVO_DEVICE static KeySet of(const std::uint8_t* flags) {
    KeySet keys{};
    OCTAVO_UNROLL
    for (int first = 0; first < kKeys; first += kLanes) {
      const int key = first + lane_index();
      keys.parts[first / kPartKeys] |= KeyMask{ptx::ballot(key < kKeys && flags[key] != 0)}
                                       << (first % kPartKeys);
    }
    return keys;
  }

  [[nodiscard]] OCTAVO_DEVICE bool has(int key) const {
    return (parts[key / kPartKeys] >> (key % kPartKeys) & 1) != 0;
  }

  [[nodiscard]] OCTAVO_DEVICE bool meets(const KeySet& other) const {
    KeyMask common = 0;
    OCTAVO_UNROLL
    for (int part = 0; part < kParts; ++part) common |= parts[part] & other.parts[part];
    return common != 0;
  }

  KeyMask parts[kParts];
};

/// A warpgroup goes through the tile of values that starts at `values`, kStepKeys keys at a time.
template <DType kType, HeadSize kHead, int kKeys>
class Scrub {
 public:
  static constexpr int kStepKeys = kGroupThreads / kLineChunks;

  OCTAVO_DEVICE explicit Scrub(int values)
      : rows_(values, index_in_group() / kLineChunks, index_in_group() % kLineChunks) {}

  /// Whether the thread's share of the step from key `first` on holds an infinity or a NaN.
  [[nodiscard]] OCTAVO_DEVICE bool finds(int first) const {
    bool found = false;
    OCTAVO_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kLineChunks) found |= !is_finite(first, chunk);
    return found;
  }

  /// Clears every chunk that holds one, and flags its key in `spoiled`.
  OCTAVO_DEVICE void clear(std::uint8_t* spoiled) const {
    OCTAVO_NO_UNROLL
    for (int first = 0; first < kKeys; first += kStepKeys) {
      bool found = false;
      OCTAVO_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += kLineChunks) {
        if (is_finite(first, chunk)) continue;
        ptx::store(rows_.at(0, chunk) + (first * kLineBytes), Words{});
        found = true;
      }
      const auto in_line = static_cast<std::uint8_t>(ptx::ballot(found) >> lane_index());
      const int thread = index_in_group();
      if (thread % kLineChunks == 0) spoiled[first + (thread / kLineChunks)] = in_line;
    }
  }

 private:
  static constexpr int kChunks = kHead.value / kChunkChannels;

  [[nodiscard]] OCTAVO_DEVICE bool is_finite(int first, int chunk) const {
    constexpr std::uint32_t kExponents = kType == DType::kBFloat16 ? 0x7f807f80 : 0x7c007c00;
    constexpr std::uint32_t kSigns = 0x80008000;
    std::uint32_t carries = 0;
    OCTAVO_UNROLL
    for (const std::uint32_t two : ptx::load<Words>(rows_.at(0, chunk) + (first * kLineBytes)).at)
      carries |= (two & kExponents) + (kSigns - kExponents);
    return (carries & kSigns) == 0;
  }

  SharedRows<kKeys> rows_;
};

}  // namespace octavo::cuda
