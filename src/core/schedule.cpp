#include "core/schedule.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace octavo {
namespace {

// Workers take tasks as they come free, so a step ends about half a task after its even share.
constexpr double kTasksPerThread = 16;

// Heads are cut only to give each thread this many tasks: in a token-major cache, only all heads
// together are one stream of memory.
constexpr double kHeadTasksPerThread = 1.9;

// In multiply-adds: some 30 microseconds of one core, against 3 or so to start a task.
constexpr double kMinTaskCost = 1'200'000;

// Reading a key from memory takes about as long as multiplying it with this many rows.
constexpr std::int64_t kRowsPerLoad = 4;

std::int64_t rows_of(const LayerSpec& spec, const Request& request) {
  return request.sequence.query_len * spec.group();
}

// The rows that can share keys, which no tile may leave: a token's, if each has its own list.
std::int64_t run_of(const LayerSpec& spec, const Request& request) {
  return spec.sparse() ? spec.group() : rows_of(spec, request);
}

struct RowTile {
  std::int64_t first;
  std::int32_t rows;
};

RowTile row_tile(const LayerSpec& spec, const Request& request, std::int64_t index) {
  const std::int64_t run = run_of(spec, request);
  const std::int64_t tiles = ceil_div(run, request.tile.rows);
  const std::int64_t offset = index % tiles * request.tile.rows;
  return {
      .first = (index / tiles * run) + offset,
      .rows = static_cast<std::int32_t>(std::min<std::int64_t>(run - offset, request.tile.rows))};
}

// A request's tasks are the product of these three.
struct Cuts {
  std::int64_t tiles;
  std::int64_t head_groups;
  std::int64_t segment_groups;

  Cuts(const LayerSpec& spec, const Request& request)
      : tiles(rows_of(spec, request) / run_of(spec, request) *
              ceil_div(run_of(spec, request), request.tile.rows)),
        head_groups(ceil_div(spec.kv_heads, request.heads_per_task)),
        segment_groups(ceil_div(request.grid.count, request.segments_per_task)) {}

  [[nodiscard]] std::int64_t tasks() const { return tiles * head_groups * segment_groups; }
};

// Of `rows` rows of one KV head over all of the keys that the request needs.
double cost_of(const LayerSpec& spec, const Request& request, std::int64_t rows) {
  return static_cast<double>(std::max(rows, kRowsPerLoad) * (spec.head_dim + spec.v_dim())) *
         request.grid.keys.size();
}

// The size of equal groups of `count` items, each group holding at most `most` and at least one.
std::int32_t group_size(std::int64_t count, double most) {
  const auto size = static_cast<std::int64_t>(std::clamp(most, 1.0, static_cast<double>(count)));
  return static_cast<std::int32_t>(ceil_div(count, ceil_div(count, size)));
}

template <class Integer>
const Request& last_at_or_before(std::span<const Request> requests, Integer Request::* start,
                                 std::int64_t index) {
  const auto starts_by = [&](const Request& request) { return request.*start <= index; };
  return *(std::partition_point(requests.begin(), requests.end(), starts_by) - 1);
}

}  // namespace

Totals schedule(const LayerSpec& spec, std::span<Request> requests, int threads,
                std::int64_t max_partials) {
  double total = 0;
  for (const Request& request : requests) {
    total += cost_of(spec, request, rows_of(spec, request)) * static_cast<double>(spec.kv_heads);
  }
  const auto due_cost = [&](double tasks_per_thread) {
    return std::max(threads == 1 ? total : total / (threads * tasks_per_thread), kMinTaskCost);
  };

  Totals totals;
  std::int64_t partials = 0;
  for (Request& request : requests) {
    const std::int32_t segments = request.grid.count;
    const std::int64_t out_rows = request.sequence.query_len * spec.q_heads;
    const bool room = partials + (out_rows * segments) <= max_partials;
    const double max_heads = request.tile.max_heads;
    const double unit = std::max(cost_of(spec, request, request.tile.rows), 1.0) / segments;
    request.segments_per_task =
        room ? group_size(segments, due_cost(kTasksPerThread) / (unit * max_heads)) : segments;
    const double heads = due_cost(kHeadTasksPerThread) / (unit * request.segments_per_task);
    request.heads_per_task = group_size(spec.kv_heads, std::min(heads, max_heads));

    request.first_task = totals.tasks;
    request.first_partial = partials;
    request.first_split_row = totals.split_rows;
    totals.tasks += Cuts(spec, request).tasks();
    if (request.split()) {
      partials += out_rows * segments;
      totals.split_rows += out_rows;
    }
  }
  return totals;
}

Task task_at(const LayerSpec& spec, std::span<const Request> requests, std::int64_t index) {
  const Request& request = last_at_or_before(requests, &Request::first_task, index);
  const Cuts cuts(spec, request);
  index -= request.first_task;
  // Neighbouring tasks read the same keys, and under a causal mask the cheapest come last.
  const RowTile tile = row_tile(spec, request, cuts.tiles - 1 - (index % cuts.tiles));
  index /= cuts.tiles;
  const std::int64_t first_head = index % cuts.head_groups * request.heads_per_task;
  const std::int64_t first_segment = index / cuts.head_groups * request.segments_per_task;

  const auto up_to = [](std::int64_t left, std::int32_t size) {
    return static_cast<std::int32_t>(std::min<std::int64_t>(left, size));
  };
  return {.request = &request,
          .first_row = tile.first,
          .rows = tile.rows,
          .first_head = static_cast<std::int32_t>(first_head),
          .heads = up_to(spec.kv_heads - first_head, request.heads_per_task),
          .first_segment = static_cast<std::int32_t>(first_segment),
          .segments = up_to(request.grid.count - first_segment, request.segments_per_task)};
}

const Request& owner_of_token(std::span<const Request> requests, std::int64_t token) {
  return last_at_or_before(requests, &Request::first_token, token);
}

const Request& owner_of_split_row(std::span<const Request> requests, std::int64_t row) {
  return last_at_or_before(requests, &Request::first_split_row, row);
}

SequenceDescription describe(const LayerSpec& spec, const Request& request,
                             const Visibility& visibility) {
  const Sequence& sequence = request.sequence;
  const TileShape& tile = request.tile;
  const Cuts cuts(spec, request);
  SequenceDescription description{.index = request.table_row,
                                  .query_len = sequence.query_len,
                                  .kv_len = sequence.kv_len,
                                  .segments = {},
                                  .tile_rows = tile.rows,
                                  .tile_keys = tile.keys,
                                  .padded_heads = tile.padded_rows,
                                  .tasks = cuts.tasks(),
                                  .split = request.split()};
  for (std::int32_t segment = 0; segment < request.grid.count; ++segment) {
    const KeyRange keys = request.grid[segment];
    if (!keys.empty()) description.segments.emplace_back(keys.begin, keys.end);
  }

  const std::int32_t key_tiles =
      ceil_div(local_keys(visibility.shard, 0, visibility.sequence.kv_len).end, tile.keys);
  for (std::int64_t index = 0; index < cuts.tiles; ++index) {
    const RowTile rows = row_tile(spec, request, index);
    const auto [any, all] = sight_of_rows(spec, visibility, rows.first, rows.rows);
    // A tile is cut to the keys that some row sees, so those ends need no mask.
    const std::int32_t first = any.begin / tile.keys;
    const std::int32_t last = any.empty() ? first : ceil_div(any.end, tile.keys);
    const std::int32_t first_full = all.begin == any.begin ? first : ceil_div(all.begin, tile.keys);
    const std::int32_t last_full = all.end == any.end ? last : all.end / tile.keys;
    const std::int32_t full = any.empty() ? 0 : std::max(last_full - first_full, 0);
    description.full_tiles += spec.kv_heads * full;
    description.masked_tiles += spec.kv_heads * (last - first - full);
    description.skipped_tiles += spec.kv_heads * (key_tiles - (last - first));
  }
  return description;
}

}  // namespace octavo
