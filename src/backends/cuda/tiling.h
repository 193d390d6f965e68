// The shapes of the attention kernels' tiles, which the host, bind and the kernels all go by.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/runtime.h"
#include "backends/cuda/tuning.h"
#include "formats/fp8_ds_mla.h"
#include "schedule/scheduler.h"

namespace octavo::cuda {

/// The rows that a warpgroup of the Hopper kernel multiplies at once, and how many such groups a
/// block has.
inline constexpr int kGroupRows = 64;
inline constexpr int kConsumers = 2;

inline constexpr int kMostTileKeys = 128;

/// The channels of a compiled kernel. A smaller head is padded with zeros inside the tile.
struct HeadSize {
  int key;
  int value;

  [[nodiscard]] OCTAVO_PORTABLE constexpr bool latent() const { return key != value; }
  /// The keys of a tile. That makes it 16 KB or so, as far as a KeyMask allows.
  [[nodiscard]] OCTAVO_PORTABLE constexpr int tile_keys() const {
    return latent() ? 16 : std::min(8192 / key, 64);
  }
  /// The rows of a tile of prefill: as many as leave a thread 128 sums.
  [[nodiscard]] OCTAVO_PORTABLE constexpr int wide_rows() const {
    return std::min(16384 / value, 128);
  }

  /// At 512 channels, the Hopper kernel's queries, keys and values would leave its shared memory no
  /// room to load ahead.
  [[nodiscard]] OCTAVO_PORTABLE constexpr bool has_hopper_kernel() const {
    return latent() || key <= 256;
  }
  // The Hopper kernel has one tile. A latent's sums need the registers of both consumers.
  [[nodiscard]] OCTAVO_PORTABLE constexpr int hopper_keys() const {
    return key <= 128 ? kMostTileKeys : 64;
  }
  [[nodiscard]] OCTAVO_PORTABLE constexpr int hopper_rows() const {
    return latent() ? kGroupRows : kConsumers * kGroupRows;
  }
};

/// How a compiled kernel finds its rows in the cache. A latent in FP8 is FlashMLA's record.
enum class Storage : std::uint8_t { kPlain, kFp8, kIntegers };

inline constexpr int kLargestHead = 512;
inline constexpr int kLatent = 512;
inline constexpr int kRope = 64;
/// In bytes, from the start of a record of fp8_ds_mla.
inline constexpr int kRopeOffset = format_of(KvFormat::kFp8DsMla).row_size(kLatent, kLatent);

inline constexpr int kNarrowRows = 16;
inline constexpr int kMediumRows = 32;

/// A thread's sums, and a maximum and a sum for each of its rows, which are four at most.
OCTAVO_PORTABLE constexpr int thread_state_floats(HeadSize head, int tile_rows, int threads) {
  return (tile_rows * head.value / threads) + 8;
}

/// The threads of a worker that hold sums.
inline int summing_threads(const Tuning& tuning) {
  return (tuning.hopper != 0 ? kConsumers : 1) * kGroupThreads;
}

/// The most runs into which a sequence is split.
inline constexpr int kMaxRuns = 512;

OCTAVO_PORTABLE constexpr HeadSize compiled_size(int key_channels) {
  return {key_channels, std::min(key_channels, +kLatent)};
}

OCTAVO_PORTABLE constexpr HeadSize head_size(const AttentionLayer& spec) {
  if (spec.latent) return {kLatent + kRope, kLatent};
  int size = 64;
  while (size < spec.head_dim || size < spec.v_dim()) size *= 2;
  return {size, size};
}

OCTAVO_PORTABLE constexpr TileShape tile_shape(const AttentionLayer& spec, const Tuning& tuning,
                                               std::int64_t query_len) {
  const HeadSize head = head_size(spec);
  const std::int64_t rows = (spec.sparse() ? 1 : query_len) * spec.group();
  // Two medium tiles keep all warps busy, where one wide tile would be half empty.
  int tile_rows = head.wide_rows();
  if (rows <= std::max(head.wide_rows() * tuning.medium_percent / 100, +kMediumRows))
    tile_rows = kMediumRows;
  if (rows <= tuning.narrow_limit) tile_rows = kNarrowRows;
  if (tuning.hopper != 0) tile_rows = rows <= kGroupRows ? kGroupRows : head.hopper_rows();
  return {.rows = tile_rows,
          .panel_rows = tile_rows,
          .row_step = tuning.hopper != 0 ? kGroupRows : tile_rows,
          .padded_rows = static_cast<std::int32_t>(round_up(rows, tile_rows) - rows),
          .max_heads = 1};
}

inline int tile_keys(const AttentionLayer& spec, const Tuning& tuning) {
  const HeadSize head = head_size(spec);
  return tuning.hopper != 0 ? head.hopper_keys() : head.tile_keys();
}

/// For a thread of a worker, on each level of its stack.
inline int state_floats_of(const AttentionLayer& spec, const Tuning& tuning,
                           std::int64_t max_tokens) {
  const HeadSize head = head_size(spec);
  const int rows =
      tuning.hopper != 0 ? head.hopper_rows() : tile_shape(spec, tuning, max_tokens).rows;
  return thread_state_floats(head, rows, summing_threads(tuning));
}

OCTAVO_PORTABLE constexpr std::int32_t segment_keys(const AttentionLayer& spec,
                                                    const Tuning& tuning) {
  return spec.sparse() ? tuning.sparse_segment : tuning.segment;
}

/// Makes sequence `index` a member and a cohort of its own.
OCTAVO_PORTABLE inline void start_cohort(const AttentionLayer& spec, const Tuning& tuning,
                                         const Step& step, const Schedule& schedule,
                                         std::int32_t index) {
  Cohort& cohort = schedule.cohorts[index];
  cohort = cohort_of(index, step.visibility(step.sequences[index], spec.listing),
                     segment_keys(spec, tuning));
  cohort.tile = tile_shape(spec, tuning, cohort.queries);
  schedule.members[index] = {.sequence = index};
}

inline std::int64_t most_segments(const AttentionLayer& spec, const Limits& limits,
                                  const Tuning& tuning) {
  return ceil_div(spec.sparse() ? spec.listing.most_keys(limits.max_kv_len) : limits.max_kv_len,
                  segment_keys(spec, tuning));
}

/// The costs are estimates: a task takes some microseconds to start, and a row of floats weighs as
/// much as a key and its value.
inline Policy policy_of(const AttentionLayer& spec, const Limits& limits, const Tuning& tuning) {
  constexpr std::int64_t kPartialsBytes = std::int64_t{128} << 20;
  const std::int64_t runs = std::min<std::int64_t>(most_segments(spec, limits, tuning), kMaxRuns);
  const auto rows_per_load = static_cast<float>(tuning.rows_per_load);
  return {.tasks_per_worker = static_cast<float>(tuning.tasks_per_worker),
          .start_cost = 1'000'000,
          .rows_per_load = rows_per_load,
          .keys_per_row = rows_per_load,
          .keys_per_partial = rows_per_load,
          .max_partials = std::min(runs > 1 ? limits.max_tokens * spec.q_heads * runs : 0,
                                   kPartialsBytes / (spec.v_dim() * std::int64_t{sizeof(float)})),
          .max_runs = kMaxRuns};
}

}  // namespace octavo::cuda
