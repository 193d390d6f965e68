// The indexer's scores, on tensor cores. A warp holds a tile of keys in its registers, and takes
// the heads of a bundle's tokens past them, 8 at a time. Warps share nothing, so there is no
// barrier.
//
// A dot product may take its channels in any order that queries and keys share. So a lane loads 16
// bytes of a row straight into the operands of two products, with no pass through shared memory.
// Every key's score is summed in the same order, wherever it lies in its tile.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/indexer.h"
#include "backends/cuda/kernels/chunk.h"
#include "backends/cuda/kernels/fragments.h"
#include "backends/cuda/kernels/owner.h"

namespace octavo::cuda {
namespace {

// The columns of one product.
constexpr int kStepHeads = 8;
// The lanes that hold the same row of an operand or of a result.
constexpr int kRowLanes = 4;

template <DType kType, int kChannels>
class KeyTile {
 public:
  static constexpr int kKeys = indexer_tile_keys(kChannels);
  /// Keys by heads.
  using Dots = Fragments<kKeys, kStepHeads>;

  /// In place of a key outside `live`, it has a copy of the nearest one inside.
  OCTAVO_DEVICE KeyTile(const ScoreArguments& call, const std::int32_t* pages, std::int32_t first,
                        KeyRange live)
      : q_(call.q) {
    const View& cache = call.k_cache;
    OCTAVO_UNROLL
    for (int row = 0; row < Dots::kOwnRows; ++row) {
      const std::int32_t key =
          std::min(std::max(first + own_row_ + Dots::row_step(row), live.begin), live.end - 1);
      const std::int32_t column = key / call.block_size;
      const Words* const from = static_cast<const Words*>(cache.data) +
                                (pages[column] * stride_of(cache, 0)) +
                                ((key - (column * call.block_size.value)) * stride_of(cache, 1));
      OCTAVO_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        // A mask makes the zeros, since its results can go to the registers that the products need.
        // Words that came straight from a load would be moved there again for every product.
        const int chunk = own_chunk_ + (load * kRowLanes);
        const auto words = ptx::load<Words>(from + std::min(chunk, chunks() - 1));
        const auto mask = static_cast<std::uint32_t>((chunk - chunks()) >> 31);
        OCTAVO_UNROLL
        for (int i = 0; i < 4; ++i)
          keys_[row / 2][(2 * load) + (i / 2)][(i % 2 * 2) + (row % 2)] = words.at[i] & mask;
      }
    }
  }

  /// Calls `body(dots, head)` for each 8 heads of a token, where `head` is that of the thread's
  /// first column. Columns past the last head repeat that one.
  template <class Body>
  OCTAVO_DEVICE void for_each_step(int token, const Body& body) const {
    const auto heads = static_cast<int>(q_.shape[1]);
    const Words* const rows =
        static_cast<const Words*>(q_.data) + (token * stride_of(q_, 0)) + own_chunk_;
    Words query[kLoads] = {};
    const auto fetch = [&](int first_head) {
      const Words* const from =
          rows + (std::min(first_head + own_row_, heads - 1) * stride_of(q_, 1));
      OCTAVO_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        if (own_chunk_ + (load * kRowLanes) < chunks())
          query[load] = ptx::load<Words>(from + (load * kRowLanes));
      }
    };
    fetch(0);
    OCTAVO_NO_UNROLL
    for (int first_head = 0; first_head < heads; first_head += kStepHeads) {
      Dots dots{};
      OCTAVO_UNROLL
      for (int step = 0; step < 2 * kLoads; ++step) {
        const std::uint32_t* const two = query[step / 2].at + (step % 2 * 2);
        OCTAVO_UNROLL
        for (int m = 0; m < kKeys / 16; ++m)
          ptx::mma<kType>(dots.at[m][0], keys_[m][step], two[0], two[1]);
      }
      fetch(first_head + kStepHeads);  // They arrive while the body works.
      body(dots, first_head + (2 * own_chunk_));
    }
  }

 private:
  static constexpr int kLoads = kChannels / kChunkChannels / kRowLanes;

  // In chunks.
  OCTAVO_DEVICE static std::int64_t stride_of(const View& array, int axis) {
    return array.strides[axis] >> 3;
  }
  // Channels past these are zeros, and are not read.
  [[nodiscard]] OCTAVO_DEVICE int chunks() const {
    return static_cast<int>(q_.shape[2]) / kChunkChannels;
  }

  const View& q_;
  const int own_row_ = Dots::first_row();
  const int own_chunk_ = lane_index() % kRowLanes;
  std::uint32_t keys_[kKeys / 16][2 * kLoads][4];
};

template <DType kType, int kChannels>
class ScoreTasks {
  using Tile = KeyTile<kType, kChannels>;
  using Dots = typename Tile::Dots;  // NOLINT(readability-redundant-typename)
  using Query = IndexerStep::Query;
  static constexpr int kKeys = Tile::kKeys;

 public:
  using Arguments = ScoreArguments;
  static constexpr int kThreads = Arguments::kWarps * kLanes;
  static constexpr int kMinBlocks = 2;
  static constexpr int kSharedBytes = 0;

  // A block takes neighbouring tasks, so that its warps find each other's queries in L1.
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const Wave& wave = call.wave;
    const IndexerStep& step = wave.step;
    if (!is_usable(step.header, step.seal, wave.rows)) return;
    const auto tokens =
        static_cast<int>(std::min<std::int64_t>(wave.end, step.header->tokens) - wave.first);
    if (tokens <= 0) return;
    const Query* const queries = step.queries + wave.first;
    const std::int64_t end_task = queries[tokens].first_task;
    const std::int64_t share = ceil_div(end_task - queries->first_task, ptx::block_count());
    const std::int64_t begin = queries->first_task + (share * ptx::block_index());
    const std::int64_t end = std::min(begin + share, end_task);
    const Query* leader = nullptr;
    for (std::int64_t task = begin + warp_index(); task < end; task += Arguments::kWarps) {
      if (leader == nullptr || task >= leader[1].first_task)
        leader = &find_owner<&Query::first_task>(queries, tokens, task);
      score_bundle(call, *leader, static_cast<std::int32_t>(task - leader->first_task));
    }
  }

 private:
  OCTAVO_DEVICE static void score_bundle(const Arguments& call, const Query& leader,
                                         std::int32_t tile_number) {
    const IndexerStep& step = call.wave.step;
    const auto first_token = static_cast<int>(&leader - step.queries);
    const int end_token = leader.bundle_end;
    const std::int32_t owner = step.owners[first_token];
    const std::int32_t first = ((leader.keys.begin / kKeys) + tile_number) * kKeys;
    const KeyRange keys{first, first + kKeys};
    const Tile tile(call, step.pages + (owner * step.columns), first,
                    {leader.keys.begin, step.queries[end_token - 1].keys.end});
    const Sequence& sequence = step.sequences[owner];
    OCTAVO_NO_UNROLL
    for (int token = first_token; token < end_token; ++token) {
      const Query& query = step.queries[token];
      const KeyMask reached = mask_of(query.keys, keys);
      if (!query.ranked || reached == 0) continue;
      KeyMask seen = reached;
      if (sequence.lengths.branches != 0)
        seen &= step.visibility(sequence).on_branch(token - sequence.first_token, keys);
      if (step.by_blocks) {
        rank_blocks(call, tile, token, first, seen);
      } else {
        rank_keys(call, tile, token, first, reached, seen);
      }
    }
  }

  OCTAVO_DEVICE static void rank_keys(const Arguments& call, const Tile& tile, int token,
                                      std::int32_t first, KeyMask reached, KeyMask seen) {
    const auto heads = static_cast<int>(call.q.shape[1]);
    const std::byte* const weights =
        call.weights.rank == 0 ? nullptr : address(call.weights, token);
    const bool wide = call.weights.dtype == DType::kFloat32;
    float totals[Dots::kOwnRows] = {};
    tile.for_each_step(token, [&](Dots& dots, int first_head) {
      OCTAVO_UNROLL
      for (int column = 0; column < Dots::kOwnColumns; ++column) {
        // A weight of 0 would not hide a column past the last head: 0 * NaN is NaN.
        const int head = first_head + column;
        if (head >= heads) continue;
        float weight = 1;
        if (weights != nullptr) {
          weight = wide ? ptx::load<float>(weights + (4 * head))
                        : ptx::widen<kType>(ptx::load<std::uint16_t>(weights + (2 * head)));
        }
        OCTAVO_UNROLL
        for (int row = 0; row < Dots::kOwnRows; ++row) {
          const float dot = dots(row, column);
          totals[row] = fmaf(dot < 0 ? 0 : dot, weight, totals[row]);
        }
      }
    });

    // Four lanes add up their parts of four rows. Each exchange halves the rows that a lane keeps.
    const auto fold = [](float even, float odd, int bit) {
      const bool keeps_odd = (lane_index() & bit) != 0;
      return (keeps_odd ? odd : even) + ptx::shuffle_xor(keeps_odd ? even : odd, bit);
    };
    Rank* const ranks = call.wave.ranks(token, 0) + first;
    OCTAVO_UNROLL
    for (int row = 0; row < Dots::kOwnRows; row += kRowLanes) {
      const float low = fold(totals[row], totals[row + 1], 1);
      const float score = fold(low, fold(totals[row + 2], totals[row + 3], 1), 2);
      const int key = Dots::first_row() + Dots::row_step(row + (lane_index() % kRowLanes));
      if ((reached >> key & 1) != 0)
        ptx::store(ranks + key, (seen >> key & 1) != 0 ? rank_of(score) : kNoRank);
    }
  }

  // A maximum is the same in any order, so the tasks that share a block need not take turns.
  OCTAVO_DEVICE static void rank_blocks(const Arguments& call, const Tile& tile, int token,
                                        std::int32_t first, KeyMask seen) {
    const auto heads = static_cast<int>(call.q.shape[1]);
    const Divisor& block_keys = call.wave.step.candidate_keys;
    const bool in_one_block = first / block_keys == (first + kKeys - 1) / block_keys;
    const int own_row = Dots::first_row();
    const KeyMask own_seen = seen >> own_row;
    Rank* const lists = call.wave.ranks(token, 0);
    tile.for_each_step(token, [&](Dots& dots, int first_head) {
      OCTAVO_UNROLL
      for (int column = 0; column < Dots::kOwnColumns; ++column) {
        const int head = first_head + column;
        const auto rank = [&](int row) {
          return (own_seen >> Dots::row_step(row) & 1) != 0 ? rank_of(dots(row, column)) : kNoRank;
        };
        const auto raise = [&](std::int32_t key, Rank to) {
          if (head < heads && to != kNoRank)
            ptx::atomic_max(lists + (head * call.wave.step.room) + (key / block_keys), to);
        };
        if (!in_one_block) {
          OCTAVO_UNROLL
          for (int row = 0; row < Dots::kOwnRows; ++row)
            raise(first + own_row + Dots::row_step(row), rank(row));
          continue;
        }
        Rank top = kNoRank;
        OCTAVO_UNROLL
        for (int row = 0; row < Dots::kOwnRows; ++row) top = std::max(top, rank(row));
        OCTAVO_UNROLL
        for (int mask = kRowLanes; mask < kLanes; mask *= 2)
          top = std::max(top, ptx::shuffle_xor(top, mask));
        if (own_row == 0) raise(first, top);
      }
    });
  }
};

template <DType kType>
Kernel kernel_for_dtype(std::int64_t head_dim) {
  return indexer_channels(head_dim) == kLargestIndexerHead
             ? kernel_of<ScoreTasks<kType, kLargestIndexerHead>>()
             : kernel_of<ScoreTasks<kType, indexer_channels(1)>>();
}

}  // namespace

Kernel score_kernel(const IndexerSpec& spec) {
  return spec.dtype == DType::kBFloat16 ? kernel_for_dtype<DType::kBFloat16>(spec.head_dim)
                                        : kernel_for_dtype<DType::kFloat16>(spec.head_dim);
}

}  // namespace octavo::cuda
