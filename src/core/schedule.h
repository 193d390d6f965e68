// A step's requests, and the tasks that they are cut into. core/scheduler.h decides the cuts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/layer_spec.h"
#include "core/segments.h"
#include "core/visibility.h"
#include "octavo/description.h"

namespace octavo {

/// A back end's choice for one request, from the spec and the request's own lengths.
///
/// The rows of a KV head are its query heads, token by token: row r is query `r / group`. All rows
/// of a tile share each load of a key.
struct TileShape {
  std::int32_t rows = 0;
  std::int32_t keys = 0;
  std::int32_t panel_rows = 0;   ///< Rows in one call of a microkernel.
  std::int32_t padded_rows = 0;  ///< Rows of zeros after the last tile's own.
  std::int32_t max_heads = 0;    ///< KV heads that one task may take together.
  std::int32_t min_segment = 0;  ///< Keys that make a segment worth its fold.
};

/// One live sequence of a bound step.
struct Request {
  Sequence sequence;
  std::int32_t table_row = 0;
  std::int32_t first_token = 0;
  TileShape tile = {};
  SegmentGrid grid = {};

  // Set by schedule().
  std::int32_t heads_per_task = 0;
  std::int32_t segments_per_task = 0;
  std::int64_t first_task = 0;
  std::int64_t first_partial = 0;    ///< Where its partial states start, if it is split.
  std::int64_t first_split_row = 0;  ///< Output rows of the split requests before it.

  /// Whether several tasks leave partial states to be merged. Otherwise a task folds its own.
  [[nodiscard]] OCTAVO_PORTABLE constexpr bool split() const {
    return segments_per_task < grid.count;
  }
};

/// One tile of rows, for some KV heads, over some segments.
struct Task {
  const Request* request = nullptr;
  std::int64_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_head = 0;
  std::int32_t heads = 0;
  std::int32_t first_segment = 0;
  std::int32_t segments = 0;
};

struct Totals {
  std::int64_t tasks = 0;
  std::int64_t split_rows = 0;
};

/// A request's tasks are the product of tiles of rows, groups of heads and groups of segments.
struct Cuts {
  OCTAVO_PORTABLE constexpr Cuts(const LayerSpec& spec, const Request& request)
      : run((spec.sparse() ? 1 : request.sequence.query_len) * spec.group()),
        tile_rows(request.tile.rows),
        tiles((spec.sparse() ? request.sequence.query_len : 1) * ceil_div(run, tile_rows)),
        head_groups(ceil_div(spec.kv_heads, request.heads_per_task)),
        segment_groups(ceil_div(request.grid.count, request.segments_per_task)) {}

  [[nodiscard]] OCTAVO_PORTABLE constexpr std::int64_t tasks() const {
    return tiles * head_groups * segment_groups;
  }

  /// A task with only its rows filled in.
  [[nodiscard]] OCTAVO_PORTABLE constexpr Task tile(std::int64_t index) const {
    const std::int64_t tiles_in_run = ceil_div(run, tile_rows);
    const std::int64_t offset = index % tiles_in_run * tile_rows;
    return {.first_row = (index / tiles_in_run * run) + offset,
            .rows = static_cast<std::int32_t>(std::min(run - offset, tile_rows))};
  }

  /// The rows that can share keys, which no tile may leave: a token's, if each has its own list.
  std::int64_t run;
  std::int64_t tile_rows;
  std::int64_t tiles;
  std::int64_t head_groups;
  std::int64_t segment_groups;
};

/// One of the step's tasks, which is this request's.
OCTAVO_PORTABLE constexpr Task task_of(const LayerSpec& spec, const Request& request,
                                       std::int64_t index) {
  const Cuts cuts(spec, request);
  index -= request.first_task;
  // Neighbouring tasks read the same keys, and under a causal mask the cheapest come last.
  Task task = cuts.tile(cuts.tiles - 1 - (index % cuts.tiles));
  index /= cuts.tiles;
  task.request = &request;
  task.first_head = static_cast<std::int32_t>(index % cuts.head_groups) * request.heads_per_task;
  task.heads =
      std::min(static_cast<std::int32_t>(spec.kv_heads) - task.first_head, request.heads_per_task);
  task.first_segment =
      static_cast<std::int32_t>(index / cuts.head_groups) * request.segments_per_task;
  task.segments = std::min(request.grid.count - task.first_segment, request.segments_per_task);
  return task;
}

Task task_at(const LayerSpec& spec, std::span<const Request> requests, std::int64_t index);

const Request& owner_of_token(std::span<const Request> requests, std::int64_t token);

/// The request that owns one of the step's split rows.
const Request& owner_of_split_row(std::span<const Request> requests, std::int64_t row);

/// The rules for a request. In a sparse step, a token sees all `list_length` keys of its list.
OCTAVO_PORTABLE constexpr Visibility visibility_of(const LayerSpec& spec, const Request& request,
                                                   const Mark* marks, std::int64_t list_length) {
  const Sequence list{.query_len = request.sequence.query_len,
                      .kv_len = static_cast<std::int32_t>(list_length)};
  return {.variant = spec.variant,
          .sequence = spec.sparse() ? list : request.sequence,
          .marks = marks + request.first_token,
          .shard = spec.sparse() ? Shard{} : spec.shard};
}

/// What `count` rows from `first` on see.
OCTAVO_PORTABLE constexpr Sight sight_of_rows(const LayerSpec& spec, const Visibility& visibility,
                                              std::int64_t first, std::int64_t count) {
  return visibility.sight(static_cast<std::int32_t>(first / spec.group()),
                          static_cast<std::int32_t>((first + count - 1) / spec.group()));
}

SequenceDescription describe(const LayerSpec& spec, const Request& request,
                             const Visibility& visibility);

}  // namespace octavo
