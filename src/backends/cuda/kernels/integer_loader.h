// Copies a tile of "int8" or "k8v4" to shared memory, as TileLoader does the other formats.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/key_finder.h"

namespace octavo::cuda {

/// Rows start at multiples of only 4 bytes, so they move in words. Eight codes land where their
/// widened chunk belongs, and a copy of the row's scale beside each thread's first codes. So a
/// thread widens what it has copied itself.
template <DType kType, HeadSize kHead, int kKeys>
class IntegerLoader : public KeyFinder<kHead, Storage::kIntegers, kKeys> {
  using Finder = KeyFinder<kHead, Storage::kIntegers, kKeys>;
  using Rows = SharedRows<kKeys>;

 public:
  static constexpr int kSlotsPerTile = 2;
  static constexpr int kSlotBytes = kKeys * kHead.key * 2;

  using Finder::Finder;

  OCTAVO_DEVICE void copy(int start, const View& cache, std::int32_t first, std::int32_t entry,
                          bool nibbles) const {
    const int own = lane_index() % kLineChunks;
    const int chunk_bytes = nibbles ? kWord : 2 * kWord;
    const int code_bytes = static_cast<int>(cache.shape[3]) - kWord;
    const std::intptr_t place = Finder::place_of(cache, first, entry);
    const Rows rows(start, Finder::first_row(kLineChunks), own);
    OCTAVO_UNROLL
    for (int row = 0; row < Finder::kWarpKeys; row += kWarpRows) {
      const std::intptr_t from = ptx::shuffle(place, row + (lane_index() / kLineChunks));
      const auto move = [&](std::byte* to, int offset, bool live) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        const auto* source = reinterpret_cast<const std::byte*>(from + offset);
        ptx::copy_word_async(to, source, (from >= 0) & live);
      };
      move(rows.at(row, 0) + (2 * kWord), code_bytes, true);
      OCTAVO_UNROLL
      for (int chunk = 0; chunk < kRowChunks; chunk += kLineChunks) {
        const int offset = (own + chunk) * chunk_bytes;
        move(rows.at(row, chunk), offset, offset < code_bytes);
        if (!nibbles) move(rows.at(row, chunk) + kWord, offset + kWord, offset < code_bytes);
      }
    }
  }

  /// Once the thread's copies have landed. A code times its scale is rounded to kType.
  OCTAVO_DEVICE static void widen(int start, bool nibbles) {
    const Rows rows(start, Finder::first_row(kLineChunks), lane_index() % kLineChunks);
    OCTAVO_UNROLL
    for (int row = 0; row < Finder::kWarpKeys; row += kWarpRows) {
      const auto scale = ptx::load<float>(rows.at(row, 0) + (2 * kWord));
      OCTAVO_UNROLL
      for (int chunk = 0; chunk < kRowChunks; chunk += kLineChunks) {
        const auto codes = ptx::load<Codes>(rows.at(row, chunk));
        const Chunk values = nibbles ? decoded<4>(codes, scale) : decoded<8>(codes, scale);
        ptx::store(rows.at(row, chunk), values.template packed<kType>());
      }
    }
  }

 private:
  static constexpr int kWord = 4;
  static constexpr int kRowChunks = kHead.key / kChunkChannels;
  static constexpr int kWarpRows = kLanes / kLineChunks;

  // A conversion from an integer is slow. So a code, made unsigned, becomes the low bits of 2^23.
  template <int kBits>
  OCTAVO_DEVICE static Chunk decoded(const Codes& codes, float scale) {
    constexpr std::uint32_t kSign = 1U << (kBits - 1);
    Chunk chunk;
    OCTAVO_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) {
      const std::uint32_t code = (codes.at[i * kBits / 32] >> (i * kBits % 32)) & ((2 * kSign) - 1);
      chunk.at[i] = (ptx::float_of(code ^ (0x4b000000 | kSign)) - (0x1p23F + kSign)) * scale;
    }
    return chunk;
  }
};

}  // namespace octavo::cuda
