// Copies a task's queries, keys and values to shared memory. A warpgroup does each copy together.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/kernels/key_finder.h"
#include "backends/cuda/kernels/shared_rows.h"
#include "formats/fp8_ds_v4_mla.h"

namespace octavo::cuda {

/// Starts to fill the first `rows` of a tile at the start of shared memory. Rows and channels past
/// the task's are zeros.
template <HeadSize kHead, int kTileRows>
OCTAVO_DEVICE void copy_queries(const AttendArguments& call, const CurrentItem& item, int rows) {
  const int own = index_in_group() % kLineChunks;
  const int left = (static_cast<int>(call.q.shape[2]) / kChunkChannels) - own;
  OCTAVO_NO_UNROLL
  for (int index = index_in_group() / kLineChunks; index < rows;
       index += kGroupThreads / kLineChunks) {
    const Row row = item.row(call, index);
    const std::byte* query =
        address(call.q, item.sequence.first_token + row.query, row.head) + (own * kChunkBytes);
    const SharedRows<kTileRows> to(0, index, own);
    const int live = index < item.rows ? left : 0;
    OCTAVO_UNROLL
    for (int chunk = 0; chunk < kHead.key / kChunkChannels; chunk += kLineChunks)
      ptx::copy_async(to.at(0, chunk), query + (chunk * kChunkBytes), chunk < live);
  }
}

/// Fills a slot with a tile of `kKeys` keys or values. A latent is both, and takes one slot.
/// Every key outside the task's, and every channel past the head's, is zeros and is not read.
///
/// A chunk of FP8 lands where one of its two widened chunks belongs, so each thread widens what it
/// has copied itself.
template <DType kType, HeadSize kHead, Storage kStorage, int kKeys>
class TileLoader : public KeyFinder<kHead, kStorage, kKeys> {
  using Finder = KeyFinder<kHead, kStorage, kKeys>;
  using Finder::kWarpKeys;
  static constexpr bool kFp8 = kStorage == Storage::kFp8;
  using Rows = SharedRows<kKeys>;
  static constexpr bool kRecords = kFp8 && kHead.latent();
  static constexpr int kTileBytes = kKeys * kHead.key * 2;

 public:
  static constexpr int kSlotsPerTile = kHead.latent() ? 1 : 2;
  /// The scales of a latent's records lie after the tile.
  static constexpr int kSlotBytes = kTileBytes + (kRecords ? kKeys * kChunkBytes : 0);

  using Finder::Finder;

  OCTAVO_DEVICE void copy(int start, const View& cache, std::int32_t first,
                          std::int32_t entry) const {
    const int team = lane_index() / kRowLanes;
    const int own = own_chunk();
    const std::intptr_t place = Finder::place_of(cache, first, entry);
    const int left =
        (static_cast<int>(cache.shape[3]) / (kFp8 ? kChunkBytes : kChunkChannels)) - own;
    const int first_row = own_row();
    const Rows rows = landing(start, first_row, own);
    OCTAVO_UNROLL
    for (int row = 0; row < kWarpKeys; row += kWarpRows) {
      const std::intptr_t from = ptx::shuffle(place, row + team) + (own * kChunkBytes);
      const auto move = [&](std::byte* to, int chunk) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        ptx::copy_async(to, reinterpret_cast<const std::byte*>(from) + (chunk * kChunkBytes),
                        (from >= 0) & (chunk < left));
      };
      OCTAVO_UNROLL
      for (int chunk = 0; chunk < kRowChunks; chunk += kRowLanes)
        move(rows.at(row, kFp8 ? 2 * chunk : chunk), chunk);
      if constexpr (kRecords) {
        move(rope(start, first_row, own, row), rope_chunk(Finder::call().step.spec.kv_format));
      }
    }
    if constexpr (kRecords) copy_scales(start, first, entry);
  }

  /// For FP8, once the thread's copies have landed. Every e4m3 is exact in either dtype, and so is
  /// its product with the power of two of a record.
  OCTAVO_DEVICE static void widen(int start, KvFormat format) {
    if constexpr (kRecords) ptx::sync_warp();  // Other lanes have copied a row's scales.
    const int first_row = own_row();
    const int own = own_chunk();
    const bool swapped = is_swapped(own);
    const Rows rows = landing(start, first_row, own);
    OCTAVO_UNROLL
    for (int row = 0; row < kWarpKeys; row += kWarpRows) {
      OCTAVO_UNROLL
      for (int chunk = 0; chunk < kRowChunks; chunk += kRowLanes) {
        if (kRecords && format == KvFormat::kFp8DsV4Mla && chunk + own >= kV4Coded / kChunkBytes)
          continue;
        const auto [at] = ptx::load<Words>(rows.at(row, 2 * chunk));
        const float factor =
            kRecords ? scale_of(format, scales(start, first_row + row), (chunk + own) * kChunkBytes)
                     : 1;
        OCTAVO_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Codes codes =
              swapped == (half == 0) ? Codes{{at[2], at[3]}} : Codes{{at[0], at[1]}};
          ptx::store(rows.at(row, (2 * chunk) + half),
                     kType == DType::kFloat16 && ptx::kHasFp8 && !kRecords
                         ? Chunk::halves(codes)
                         : Chunk::decoded(codes, factor).template packed<kType>());
        }
      }
      if constexpr (kRecords) place_rope(format, Rows(start, first_row, own), row);
    }
  }

 private:
  // Of a row as it is stored; of a record, only the codes.
  static constexpr int kRowChunks = kFp8 ? kHead.value / kChunkBytes : kHead.key / kChunkChannels;
  static constexpr int kRowLanes = std::min(+kRowChunks, +kLineChunks);
  static constexpr int kWarpRows = kLanes / kRowLanes;

  OCTAVO_DEVICE static int own_row() { return Finder::first_row(kRowLanes); }
  OCTAVO_DEVICE static int own_chunk() { return lane_index() % kRowLanes; }

  // A line of FP8 widens into two. The lanes of the second take their halves in the other order, so
  // that no two lanes meet in a bank.
  OCTAVO_DEVICE static bool is_swapped(int own) { return own >= kLineChunks / 2; }
  OCTAVO_DEVICE static Rows landing(int start, int row, int own) {
    return {start, row, kFp8 ? (2 * own) + (is_swapped(own) ? 1 : 0) : own};
  }

  static constexpr int kV4Coded = formats::v4_layout(KvFormat::kFp8DsV4Mla).coded;

  // Where a record's bfloat16 channels start. V4.1's has none, and ends before this.
  OCTAVO_DEVICE static int rope_chunk(KvFormat format) {
    return (format == KvFormat::kFp8DsV4Mla ? kV4Coded : +kRopeOffset) / kChunkBytes;
  }

  // The first lanes of a row each copy a word.
  OCTAVO_DEVICE void copy_scales(int start, std::int32_t first, std::int32_t entry) const {
    const std::intptr_t place = Finder::scales_place_of(first, entry);
    const int offset = own_chunk() * int{sizeof(float)};
    OCTAVO_UNROLL
    for (int row = 0; row < kWarpKeys; row += kWarpRows) {
      const std::intptr_t from = ptx::shuffle(place, row + (lane_index() / kRowLanes)) + offset;
      if (offset >= Finder::call().v_cache.shape[3]) continue;
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* source = reinterpret_cast<const std::byte*>(from);
      ptx::copy_word_async(scales(start, own_row() + row) + offset, source, from >= 0);
    }
  }

  OCTAVO_DEVICE static float scale_of(KvFormat format, const std::byte* row_scales, int channel) {
    constexpr int kV4Group = formats::v4_layout(KvFormat::kFp8DsV4Mla).group;
    constexpr int kV41Group = formats::v4_layout(KvFormat::kFp8DsV41Mla).group;
    if (format == KvFormat::kFp8DsMla)
      return ptx::load<float>(row_scales + (channel / formats::Fp8DsMla::kGroup * sizeof(float)));
    const int group = format == KvFormat::kFp8DsV4Mla ? channel / kV4Group : channel / kV41Group;
    return formats::E8M0::value_of(ptx::load<std::uint8_t>(row_scales + group));
  }

  // The bfloat16 channels have landed after the latent. Those of V4's record are its last instead.
  OCTAVO_DEVICE static void place_rope(KvFormat format, const Rows& rows, int row) {
    const bool moves = format == KvFormat::kFp8DsV4Mla;
    if (kType == DType::kBFloat16 && !moves) return;
    std::byte* const from = rows.at(row, kLatent / kChunkChannels);
    auto words = ptx::load<Words>(from);
    if constexpr (kType != DType::kBFloat16)
      words = Chunk::of<DType::kBFloat16>(words).packed<kType>();
    if (moves) ptx::store(rows.at(row, kV4Coded / kChunkChannels), words);
    ptx::store(from, moves ? Words{} : words);
  }

  OCTAVO_DEVICE static std::byte* scales(int start, int row) {
    return ptx::shared_memory() + start + kTileBytes + (row * kChunkBytes);
  }
  OCTAVO_DEVICE static std::byte* rope(int start, int first_row, int own, int row) {
    return Rows(start, first_row, own).at(row, kLatent / kChunkChannels);
  }
};

}  // namespace octavo::cuda
