// The largest step that a plan serves, and the bounds that Octavo puts on every size.
#pragma once

#include <cstdint>
#include <optional>

#include "octavo/device.h"

namespace octavo {

// A spec.
inline constexpr std::int64_t kMaxHeads = 1024;
inline constexpr std::int64_t kHeadDimStep = 8;
inline constexpr std::int64_t kMaxHeadDim = 576;
inline constexpr std::int64_t kMaxMlaDim = 2048;
inline constexpr std::int64_t kMaxTopk = 4096;
inline constexpr std::int64_t kMaxKeyGroup = 1024;  ///< An index_block_size or a compress_ratio.
inline constexpr std::int64_t kMaxWorld = 4096;     ///< The ranks of a shard.
inline constexpr std::int64_t kMaxStateDim = 1024;  ///< Either size of a head's recurrent state.
inline constexpr std::int64_t kMaxConvChannels = std::int64_t{1} << 20;
inline constexpr std::int64_t kMaxConvWidth = 64;

// Either size of a weight of linear.
inline constexpr std::int64_t kMaxFeatures = std::int64_t{1} << 24;

// A plan.
inline constexpr std::int64_t kMaxTokens = std::int64_t{1} << 24;
inline constexpr std::int64_t kMaxSeqs = std::int64_t{1} << 20;
inline constexpr std::int64_t kMaxKvLen = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxBlocks = (std::int64_t{1} << 31) - 1;
inline constexpr std::int64_t kMaxStateSlots = (std::int64_t{1} << 31) - 1;
inline constexpr std::int64_t kMaxThreads = 1024;

// One sequence of a batch.
inline constexpr std::int64_t kMaxTreeNodes = 1024;
inline constexpr std::int64_t kMaxRanges = std::int64_t{1} << 16;

/// Limits fix the size of the scratch. They never change a result's bits.
struct Limits {
  /// Page ids run from 0 to num_blocks - 1. A cache may have more pages; those are never touched.
  std::int64_t num_blocks = 0;
  /// The most live query tokens in a step.
  std::int64_t max_tokens = 0;
  /// The most sequences in a step.
  std::int64_t max_seqs = 0;
  /// The longest sequence, with the step's own tokens.
  std::int64_t max_kv_len = 0;
  /// The most threads that a step uses; by default, num_threads() when the plan is made. On a
  /// GPU these are thread blocks, and by default as many as can be resident at once.
  std::optional<std::int64_t> max_threads = std::nullopt;
  /// Where the scratch and the arrays of data lie.
  Device device = {};
};

}  // namespace octavo
