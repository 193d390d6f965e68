// A task of the attention kernels, worked out from the schedule.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cuda/step.h"

namespace octavo::cuda {

/// How far a task has come through its segments.
struct Progress {
  Progress() = default;
  OCTAVO_PORTABLE Progress(SegmentGrid grid, KeyRange keys)
      : segments(grid.touching(keys)), tree(segments.begin), waiting(0) {
    begin_segment(grid, keys);
  }

  [[nodiscard]] OCTAVO_PORTABLE bool on_last_segment() const {
    return segments.begin + 1 == segments.end;
  }

  OCTAVO_PORTABLE void next_segment(SegmentGrid grid, KeyRange keys) {
    waiting += 1 - folds;
    ++segments.begin;
    begin_segment(grid, keys);
  }

  SegmentRange segments;  ///< From the current one on.
  FoldTree tree;
  std::int32_t waiting;  ///< Results on the stack.
  std::int32_t folds;    ///< How many of those the current segment's result takes in.
  std::int32_t end_key;  ///< Of the current segment.

 private:
  OCTAVO_PORTABLE void begin_segment(SegmentGrid grid, KeyRange keys) {
    end_key = keys.empty() ? 0 : std::min(grid.keys({0, segments.begin + 1}).end, keys.end);
    folds = on_last_segment() ? waiting : tree.folds_before(segments.begin + 1);
  }
};

/// A tile of rows of one KV head, over one run of segments. It holds all that the step says of it.
struct alignas(16) Task {
  /// Becomes the step's task number `index`, which must fall in `turn`.
  OCTAVO_PORTABLE void locate(const AttentionStep& step, const Turn& turn, std::int32_t index) {
    const WorkItem item = item_of(step.spec, step.schedule, turn, index);
    const Cohort& cohort = *item.cohort;
    const Member& member = step.schedule.members[turn.cohort];
    const auto group = static_cast<std::uint32_t>(step.spec.group());
    const auto first_row = static_cast<std::uint32_t>(item.first_row);
    sequence = step.sequences[turn.cohort];
    runs = member.runs;
    first_partial = member.first_partial + item.run;
    tile_rows = cohort.tile.rows;
    rows = item.rows;
    kv_head = item.first_head;
    first_query = static_cast<std::int32_t>(first_row / group);
    last_query = static_cast<std::int32_t>((first_row + rows - 1) / group);
    first_in_group = static_cast<std::int32_t>(first_row % group);
    grid = cohort.grid;
    keys = grid.keys(cohort.runs[item.run]);
    if (!step.spec.sparse()) return find_keys(step);
    sequence.lengths.branches = 0;  // A list has no mask.
  }

  /// Cuts the run's keys to those that some row sees. A sparse task needs its `list_length` first.
  OCTAVO_PORTABLE void find_keys(const AttentionStep& step) {
    const Sight sight = visibility(step).sight(first_query, last_query);
    keys = sight.any & keys;
    unmasked = sight.all;
    progress = Progress(grid, keys);
  }

  [[nodiscard]] OCTAVO_PORTABLE Visibility visibility(const AttentionStep& step) const {
    return step.visibility(sequence, list_length);
  }

  /// Whether some key that the task reads may be hidden from one of its rows.
  [[nodiscard]] OCTAVO_PORTABLE bool hides_keys() const {
    return first_query != last_query || sequence.lengths.branches != 0;
  }

  /// Where the first tile of `tile_keys` keys starts. Tiles lie on the grid, as segments do.
  [[nodiscard]] OCTAVO_PORTABLE std::int32_t first_key(int tile_keys) const {
    return keys.empty() ? kMaxKvLen : keys.begin - ((keys.begin - grid.origin) % tile_keys);
  }

  Sequence sequence;
  std::int32_t runs;           ///< Of the sequence. With several, the task leaves partials.
  std::int32_t first_partial;  ///< That of the sequence's first row, for this run.
  std::int32_t tile_rows;
  std::int32_t rows;  ///< Or 0, if the step has no such task.
  std::int32_t kv_head;
  std::int32_t first_query;
  std::int32_t last_query;
  std::int32_t first_in_group;  ///< The first row, among its query's heads.
  std::int32_t list_length;
  SegmentGrid grid;
  KeyRange keys;  ///< All that the task reads.
  KeyRange unmasked;
  Progress progress;
};

}  // namespace octavo::cuda
