// Cuts a step into tasks. The scheduler decides who computes what, and nothing about the result.
#pragma once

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
  TileShape tile;
  SegmentGrid grid;

  // Set by schedule().
  std::int32_t heads_per_task = 0;
  std::int32_t segments_per_task = 0;
  std::int64_t first_task = 0;
  std::int64_t first_partial = 0;    ///< Where its partial states start, if it is split.
  std::int64_t first_split_row = 0;  ///< Output rows of the split requests before it.

  /// Whether several tasks leave partial states to be merged. Otherwise a task folds its own.
  [[nodiscard]] constexpr bool split() const { return segments_per_task < grid.count; }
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

/// Sizes the tasks for `threads` workers, with room for `max_partials` states of one row each.
Totals schedule(const LayerSpec& spec, std::span<Request> requests, int threads,
                std::int64_t max_partials);

Task task_at(const LayerSpec& spec, std::span<const Request> requests, std::int64_t index);

const Request& owner_of_token(std::span<const Request> requests, std::int64_t token);

/// The request that owns one of the step's split rows.
const Request& owner_of_split_row(std::span<const Request> requests, std::int64_t row);

/// What `count` rows from `first` on see.
constexpr Sight sight_of_rows(const LayerSpec& spec, const Visibility& visibility,
                              std::int64_t first, std::int64_t count) {
  return visibility.sight(static_cast<std::int32_t>(first / spec.group()),
                          static_cast<std::int32_t>((first + count - 1) / spec.group()));
}

SequenceDescription describe(const LayerSpec& spec, const Request& request,
                             const Visibility& visibility);

}  // namespace octavo
