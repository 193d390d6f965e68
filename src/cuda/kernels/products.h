// Q K^T and P V for one warp, on tensor cores.
//
// A block's four warps share out the rows of a tile. With too few rows for that, they share out the
// channels, 16 at a time in turn: each then has a part of every score, which they add up through
// shared memory, and its own channels of the output. Either way no two warps hold the same sum.
#pragma once

#include <cstdint>

#include "cuda/kernels/job.h"
#include "cuda/kernels/tile.h"
#include "cuda/tiling.h"

namespace octavo::cuda {

/// Floats in the layout of mma's results. Of each 8 rows, a thread has row `lane / 4`, and of each
/// 8 columns, column `2 * (lane % 4)` and the next.
template <int kRows, int kColumns>
struct Fragments {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / 4;

  OCTAVO_DEVICE float& operator()(int row, int column) {
    return at[row / 2][column / 2][(row % 2 * 2) + (column % 2)];
  }

  /// Calls `body(element, column)` along one of the thread's rows.
  template <class Body>
  OCTAVO_DEVICE void each(int row, const Body& body) {
    OCTAVO_UNROLL
    for (int column = 0; column < kOwnColumns; ++column) body((*this)(row, column), column);
  }

  // Where the thread's own row and column lie among the warp's.
  OCTAVO_DEVICE static int row_of(int row) { return (row * 8) + (lane_index() / 4); }
  OCTAVO_DEVICE static int column_of(int column) {
    return (column / 2 * 8) + (column % 2) + (lane_index() % 4 * 2);
  }

  float at[kRows / 16][kColumns / 8][4] = {};
};

/// It has the first kBytes of shared memory.
template <DType kType, HeadSize kHead, int kTileRows>
class Products {
  static constexpr int kWarps = kAttendThreads / kLanes;
  static constexpr int kKeys = kHead.tile_keys();
  // A latent is read from shared memory once for each warp that has rows of its own.
  static constexpr int kRowWarps = kHead.latent() ? 1 : std::min(kTileRows / 16, +kWarps);
  static constexpr int kChannelWarps = kWarps / kRowWarps;
  static constexpr int kSteps = kHead.key / 16 / kChannelWarps;
  using Rows = Tile<kHead.key>;

 public:
  static constexpr int kRows = kTileRows / kRowWarps;
  using Scores = Fragments<kRows, kKeys>;
  using Sums = Fragments<kRows, kHead.value / kChannelWarps>;

  /// Shared memory holds the parts of the scores, or else the queries: whole rows of those would
  /// not fit in registers.
  static constexpr bool kSharesChannels = kChannelWarps > 1;
  static constexpr int kBytes =
      kSharesChannels ? kAttendThreads * sizeof(Scores) : kTileRows * Rows::kRowBytes;

  OCTAVO_DEVICE static int first_row() { return warp_index() / kChannelWarps * kRows; }
  OCTAVO_DEVICE static int channel_warp() { return warp_index() % kChannelWarps; }

  /// The channel of the output that a column of a thread's sums is.
  OCTAVO_DEVICE static int channel_of(int column) {
    return (((column / 4 * kChannelWarps) + channel_warp()) * 16) + Sums::column_of(column % 4);
  }

  /// Rows and channels past the task's are zeros. Copies join the next group that is committed.
  OCTAVO_DEVICE Products(const AttendArguments& call, const Job& job) {
    const auto channels = static_cast<int>(call.q.shape[2]);
    const auto query_at = [&](int index) {
      const Row row = job.row(call, index);
      return address(call.q, job.request.first_token + row.query, row.head);
    };
    if constexpr (kSharesChannels) {
      OCTAVO_UNROLL
      for (int row = 0; row < Scores::kOwnRows; ++row) {
        const int index = first_row() + Scores::row_of(row);
        const std::byte* query = query_at(index);
        OCTAVO_UNROLL
        for (int pair = 0; pair < 2 * kSteps; ++pair) {
          const int channel = channel_of(2 * pair);
          queries_[pair / 2][row / 2][(pair % 2 * 2) + (row % 2)] =
              index < job.rows && channel < channels
                  ? ptx::load<std::uint32_t>(query + (2 * channel))
                  : 0;
        }
      }
    } else {
      OCTAVO_NO_UNROLL
      for (int index = ptx::thread_index() / kRowLanes; index < kTileRows;
           index += kAttendThreads / kRowLanes) {
        const int own = lane_index() % kRowLanes;
        const std::byte* query = query_at(index);
        OCTAVO_UNROLL
        for (int chunk = 0; chunk < Rows::kChunks; chunk += kRowLanes) {
          ptx::copy_async(Rows(0, index, own).at(0, chunk), query + ((chunk + own) * kChunkBytes),
                          index < job.rows && (chunk + own) * kChunkChannels < channels);
        }
      }
    }
  }

  /// After a barrier, `gather` completes the result.
  OCTAVO_DEVICE Scores score(int keys) {
    const int lane = lane_index();
    const Rows key_rows(keys, (lane % 8) + (lane / 16 * 8), (2 * channel_warp()) + (lane / 8 % 2));
    const Rows query_rows(0, first_row() + (lane % 16), lane / 16);
    Scores scores;
    OCTAVO_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      auto& query = queries_[kSharesChannels ? step : 0];
      OCTAVO_UNROLL
      for (int m = 0; m < kRows / 16 && !kSharesChannels; ++m)
        ptx::load_matrices(query[m], query_rows.at(16 * m, 2 * step));
      OCTAVO_UNROLL
      for (int n = 0; n < kKeys / 8; n += 2) {
        std::uint32_t key[4];
        ptx::load_matrices(key, key_rows.at(8 * n, 2 * kChannelWarps * step));
        OCTAVO_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          ptx::mma<kType>(scores.at[m][n], query[m], key[0], key[1]);
          ptx::mma<kType>(scores.at[m][n + 1], query[m], key[2], key[3]);
        }
      }
    }
    for_each_part(scores, [&](const float (&own)[4], int offset) {
      ptx::store(part_of(warp_index()) + offset, Floats{{own[0], own[1], own[2], own[3]}});
    });
    return scores;
  }

  /// Every warp adds the parts in the same order, so all get the same bits.
  OCTAVO_DEVICE static void gather(Scores& scores) {
    for_each_part(scores, [&](float (&whole)[4], int offset) {
      OCTAVO_UNROLL
      for (int warp = 0; warp < kChannelWarps; ++warp) {
        const auto part = ptx::load<Floats>(part_of(warp_index() - channel_warp() + warp) + offset);
        OCTAVO_UNROLL
        for (int i = 0; i < 4; ++i) whole[i] = warp == 0 ? part.at[i] : whole[i] + part.at[i];
      }
    });
  }

  /// Two results of mma, rounded and side by side, have the layout of its first operand.
  OCTAVO_DEVICE static void accumulate(const Scores& weights, int values, Sums& sums) {
    const Rows value_rows(values, lane_index() % 16, (2 * channel_warp()) + (lane_index() / 16));
    OCTAVO_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      std::uint32_t weight[kRows / 16][4];
      OCTAVO_UNROLL
      for (int i = 0; i < kRows / 4; ++i) {
        const float* two = &weights.at[i / 4][(2 * step) + (i % 4 / 2)][i % 2 * 2];
        weight[i / 4][i % 4] = ptx::pack<kType>(two[0], two[1]);
      }
      OCTAVO_UNROLL
      for (int n = 0; n < Sums::kOwnColumns / 2; n += 2) {
        std::uint32_t value[4];
        ptx::load_transposed(value, value_rows.at(16 * step, kChannelWarps * n));
        OCTAVO_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          ptx::mma<kType>(sums.at[m][n], weight[m], value[0], value[1]);
          ptx::mma<kType>(sums.at[m][n + 1], weight[m], value[2], value[3]);
        }
      }
    }
  }

 private:
  OCTAVO_DEVICE static std::byte* part_of(int warp) {
    return ptx::shared_memory() + (warp * kLanes * sizeof(Scores)) +
           (lane_index() * sizeof(Floats));
  }

  template <class Body>
  OCTAVO_DEVICE static void for_each_part(Scores& scores, const Body& body) {
    OCTAVO_UNROLL
    for (int i = 0; i < kRows * kKeys / 128 && kSharesChannels; ++i)
      body(scores.at[i / (kKeys / 8)][i % (kKeys / 8)], i * kLanes * int{sizeof(Floats)});
  }

  std::uint32_t queries_[kSharesChannels ? kSteps : 1][kRows / 16][4];
};

}  // namespace octavo::cuda
