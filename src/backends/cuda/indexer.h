// The indexer's bound step, and what each of its kernels takes.
//
// Tokens go in waves, so that the scratch never grows with queries times keys. One launch ranks the
// candidates of a wave's lists, which are keys or blocks of keys, and the next keeps the best.
#pragma once

#include <cstdint>

#include "backends/cuda/arguments.h"
#include "schedule/indexer.h"

namespace octavo::cuda {

inline constexpr int kLargestIndexerHead = 256;

/// The channels of the compiled kernel that takes a head size.
constexpr int indexer_channels(std::int64_t head_dim) {
  return head_dim <= 128 ? 128 : kLargestIndexerHead;
}

/// The keys of a warp's tile: as many as take 128 registers of each thread.
OCTAVO_PORTABLE constexpr int indexer_tile_keys(int channels) { return 8192 / channels; }

struct IndexerStep : DeviceStep {
  /// A thread of the top-k reads this many ranks at once.
  static constexpr int kRanksAtOnce = 16;

  /// What bind works out for a token. A *bundle* is neighbouring tokens of one sequence and one
  /// wave, which share each load of a key. A task scores one tile of keys for one bundle.
  struct Query {
    std::int64_t first_task = 0;  ///< A bundle's tasks all count at its first token.
    KeyRange keys;                ///< All that it sees, and a tree's other branches.
    std::int32_t bundle_end = 0;
    std::int32_t tail = -1;  ///< The last entry of its list, if that is an unfinished group.
    bool ranked = false;     ///< If not, it keeps all candidates, and none is scored.
  };

  explicit IndexerStep(const BoundStep& step);

  [[nodiscard]] OCTAVO_PORTABLE KeyRange candidates(KeyRange keys) const {
    if (keys.empty()) return {};
    return {.begin = keys.begin / candidate_keys, .end = ((keys.end - 1) / candidate_keys) + 1};
  }

  IndexerSpec spec;
  bool by_blocks;
  Divisor candidate_keys;  ///< The keys of a block, or 1.
  std::int32_t lists;      ///< Of a token.
  std::int64_t room;       ///< For the ranks of one list.
  std::int32_t tile_keys;
  std::int32_t bundle_tokens;
  std::int32_t wave_tokens;
  Query* queries;  ///< One more than the step has tokens, which holds the number of tasks.
  Rank* ranks;     ///< [wave_tokens, lists, room], by the candidate's number.
};

struct IndexerScheduleArguments {
  IndexerStep step;
};

/// The rows [first, end) of a call. Those past the step's tokens are padding.
struct Wave {
  /// The ranks of one of a token's lists.
  [[nodiscard]] OCTAVO_PORTABLE Rank* ranks(std::int64_t token, int list) const {
    return step.ranks + ((((token - first) * step.lists) + list) * step.room);
  }

  IndexerStep step;
  std::int64_t rows;  ///< Of the whole call.
  std::int64_t first;
  std::int64_t end;
};

/// Gives every block the lowest score, since several tasks raise it.
struct ResetRanksArguments {
  Wave wave;
};

struct ScoreArguments {
  static constexpr int kWarps = 4;

  Wave wave;
  View q;
  View weights;
  View k_cache;
  Divisor block_size;
};

struct TopKArguments {
  Wave wave;
  MutableView out;  ///< [tokens, lists, width]
};

Kernel kernel_for(const IndexerScheduleArguments&);
Kernel kernel_for(const ResetRanksArguments&);
Kernel kernel_for(const TopKArguments&);
Kernel score_kernel(const IndexerSpec& spec);

inline Kernel kernel_for(const ScoreArguments& call) { return score_kernel(call.wave.step.spec); }

}  // namespace octavo::cuda
