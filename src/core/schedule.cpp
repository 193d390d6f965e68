#include "core/schedule.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace octavo {
namespace {

template <class Integer>
const Request& last_at_or_before(std::span<const Request> requests, Integer Request::* start,
                                 std::int64_t index) {
  const auto starts_by = [&](const Request& request) { return request.*start <= index; };
  return *(std::partition_point(requests.begin(), requests.end(), starts_by) - 1);
}

}  // namespace

Task task_at(const LayerSpec& spec, std::span<const Request> requests, std::int64_t index) {
  return task_of(spec, last_at_or_before(requests, &Request::first_task, index), index);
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
    const Task rows = cuts.tile(index);
    const auto [any, all] = sight_of_rows(spec, visibility, rows.first_row, rows.rows);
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
