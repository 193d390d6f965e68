// Q K^T and P V for one warp, on tensor cores.
//
// A block's four warps share out the rows of a tile. With too few rows for that, several warps form
// a team for the same 16. Each member computes a part of the scores, all gather them through shared
// memory, and each sums its own channels of the values. So no two warps ever hold the same sum.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/fragments.h"
#include "backends/cuda/kernels/loader.h"

namespace octavo::cuda {

/// It has the first kBytes of shared memory.
template <DType kType, HeadSize kHead, int kTileRows>
class Products {
 public:
  static constexpr int kThreads = kGroupThreads;
  static constexpr int kKeys = kHead.tile_keys();

 private:
  static constexpr int kTeams = std::min(kTileRows / 16, kThreads / kLanes);
  static constexpr int kMembers = kThreads / kLanes / kTeams;
  // A score is one chain over the channels. From 512 channels on it is four, which take 16 each in
  // turn and are added as (0 + 2) + (1 + 3). That holds for every number of rows.
  static constexpr int kChains = kHead.key >= 512 ? 4 : 1;
  // Members share out the keys as far as those go, and then the chains. Any others repeat the work.
  static constexpr int kKeyShares = std::min(kKeys / 16, +kMembers);
  static constexpr int kChannelShares = std::min(kMembers / kKeyShares, +kChains);
  static constexpr int kOwnChains = kChains / kChannelShares;
  static_assert(kOwnChains <= 2);
  static constexpr int kPartKeys = kKeys / kKeyShares;
  static constexpr int kSteps = kHead.key / 16 / kChannelShares;
  // Of such wide queries in the largest tile, the last steps' do not fit in the registers.
  static constexpr int kParkedSteps = kOwnChains > 1 ? 2 : 0;
  using Rows = SharedRows<kKeys>;

 public:
  static constexpr int kRows = kTileRows / kTeams;
  using Part = Fragments<kRows, kPartKeys>;
  using Scores = Fragments<kRows, kKeys>;
  using Sums = Fragments<kRows, kHead.value / kMembers>;

  /// Teams have their parts there. A warp that is alone has its queries there, since its sums leave
  /// no registers for them.
  static constexpr int kBytes = kMembers > 1
                                    ? kThreads * (sizeof(Part) + (kParkedSteps * sizeof(Words)))
                                    : kTileRows * kHead.key * 2;

  OCTAVO_DEVICE static int first_row() { return warp_index() / kMembers * kRows; }

  /// Which channels the columns of a thread's sums are.
  OCTAVO_DEVICE static int first_channel() { return (member() * 16) + Sums::first_column(); }
  OCTAVO_DEVICE static constexpr int channel_step(int column, int shares = kMembers) {
    return (column / 4 * shares * 16) + Sums::column_step(column % 4);
  }

  /// Rows and channels past the task's are zeros. Copies join the next group that is committed.
  OCTAVO_DEVICE Products(const AttendArguments& call, const CurrentItem& item) {
    if constexpr (kMembers > 1) {
      OCTAVO_UNROLL
      for (int row = 0; row < 2; ++row) {
        const int index = first_row() + Part::first_row() + Part::row_step(row);
        const int channel = (member() % kChannelShares * 16) + Part::first_column();
        const int left = index < item.rows ? static_cast<int>(call.q.shape[2]) - channel : 0;
        const Row place = item.row(call, index);
        const std::byte* query =
            address(call.q, item.sequence.first_token + place.query, place.head, channel);
        OCTAVO_UNROLL
        for (int pair = 0; pair < 2 * kSteps; ++pair) {
          const int step = channel_step(2 * pair, kChannelShares);
          queries_[pair / 2][0][(pair % 2 * 2) + row] =
              step < left ? ptx::load<std::uint32_t>(query + (2 * step)) : 0;
        }
      }
      OCTAVO_UNROLL
      for (int step = kSteps - kParkedSteps; step < kSteps; ++step) {
        const auto& query = queries_[step][0];
        ptx::store(parked(step), Words{{query[0], query[1], query[2], query[3]}});
      }
    } else {
      copy_queries<kHead, kTileRows>(call, item, kTileRows);
    }
  }

  OCTAVO_DEVICE Part score(int keys) {
    const int lane = lane_index();
    const int own = member();
    const Rows key_rows(
        keys, (own / kChannelShares % kKeyShares * kPartKeys) + (lane % 8) + (lane / 16 * 8),
        (own % kChannelShares * 2) + (lane / 8 % 2));
    const SharedRows<kTileRows> query_rows(0, first_row() + (lane % 16), lane / 16);
    Part chains[kOwnChains] = {};
    // Unrolled further, the largest tile has so many fragments loaded ahead that it spills.
    OCTAVO_UNROLL_BY(sizeof(Sums) + sizeof(Part) > 160 * sizeof(float) ? 2 : kSteps)
    for (int step = 0; step < kSteps; ++step) {
      auto& query = queries_[kMembers > 1 ? step : 0];
      Part& part = chains[step % kOwnChains];
      if (step >= kSteps - kParkedSteps) {
        const auto words = ptx::load<Words>(parked(step));
        OCTAVO_UNROLL
        for (int i = 0; i < 4; ++i) query[0][i] = words.at[i];
      }
      OCTAVO_UNROLL
      for (int m = 0; m < kRows / 16 && kMembers == 1; ++m)
        ptx::load_matrices(query[m], query_rows.at(16 * m, 2 * step));
      OCTAVO_UNROLL
      for (int n = 0; n < kPartKeys / 8; n += 2) {
        std::uint32_t key[4];
        ptx::load_matrices(key, key_rows.at(8 * n, 2 * kChannelShares * step));
        OCTAVO_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          ptx::mma<kType>(part.at[m][n], query[m], key[0], key[1]);
          ptx::mma<kType>(part.at[m][n + 1], query[m], key[2], key[3]);
        }
      }
    }
    Part& part = chains[0];
    OCTAVO_UNROLL
    for (int row = 0; row < Part::kOwnRows && kOwnChains > 1; ++row)
      part.each(row, [&](float& sum, int column) { sum += chains[kOwnChains - 1](row, column); });
    Floats* const shared = parts(warp_index());
    OCTAVO_UNROLL
    for (int n = 0; n < kPartKeys / 8 && kMembers > 1; ++n) {
      const float (&four)[4] = part.at[0][n];
      ptx::store(shared + (n * kLanes), Floats{{four[0], four[1], four[2], four[3]}});
    }
    return part;
  }

  /// A barrier must stand before it. Every member adds in the same order, and gets the same bits.
  OCTAVO_DEVICE static Scores gather(const Part& own) {
    if constexpr (kMembers == 1) {
      return own;
    } else {
      constexpr int kEach = kPartKeys / 8;
      const Floats* const shared = parts(warp_index() / kMembers * kMembers);
      Scores scores;
      OCTAVO_UNROLL
      for (int i = 0; i < kKeyShares * kEach; ++i) {
        Floats shares[kChannelShares];
        OCTAVO_UNROLL
        for (int share = 0; share < kChannelShares; ++share) {
          const int from = (i / kEach * kChannelShares) + share;
          shares[share] = ptx::load<Floats>(shared + (((from * kEach) + (i % kEach)) * kLanes));
        }
        OCTAVO_UNROLL
        for (int j = 0; j < 4; ++j) {
          OCTAVO_UNROLL
          for (int share = kChannelShares - 1; share > 0; --share)
            shares[share - (share > 1 ? 2 : 1)].at[j] += shares[share].at[j];
          scores.at[0][i][j] = shares[0].at[j];
        }
      }
      return scores;
    }
  }

  OCTAVO_DEVICE static void accumulate(const Weights<kType, kRows, kKeys>& weights, int values,
                                       Sums& sums) {
    const int lane = lane_index();
    const Rows value_rows(values, lane % 16, (2 * member()) + (lane / 16));
    OCTAVO_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      OCTAVO_UNROLL
      for (int n = 0; n < Sums::kOwnColumns / 2; n += 2) {
        std::uint32_t value[4];
        ptx::load_transposed(value, value_rows.at(16 * step, kMembers * n));
        OCTAVO_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          ptx::mma<kType>(sums.at[m][n], weights.at[step][m], value[0], value[1]);
          ptx::mma<kType>(sums.at[m][n + 1], weights.at[step][m], value[2], value[3]);
        }
      }
    }
  }

 private:
  OCTAVO_DEVICE static int member() { return warp_index() % kMembers; }

  OCTAVO_DEVICE static Floats* parts(int warp) {
    return reinterpret_cast<Floats*>(ptx::shared_memory() + (warp * kLanes * sizeof(Part))) +
           lane_index();
  }

  OCTAVO_DEVICE static Words* parked(int step) {
    return reinterpret_cast<Words*>(ptx::shared_memory() + (kThreads * sizeof(Part))) +
           ((kSteps - 1 - step) * kThreads) + ptx::thread_index();
  }

  std::uint32_t queries_[kMembers > 1 ? kSteps : 1][kRows / 16][4];
};

}  // namespace octavo::cuda
