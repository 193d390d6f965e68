#include "schedule/schedule.h"

#include <algorithm>
#include <span>

#include "base/arithmetic.h"

namespace octavo {
namespace {

// With the tile of `cohort`, which is the sequence's last.
void count_tiles(const AttentionLayer& spec, const Visibility& visibility, Cohort cohort,
                 SequenceDescription& description) {
  cohort.queries = visibility.lengths.query_len;
  const Cuts cuts(spec, cohort);
  const auto size = static_cast<std::int32_t>(description.tile_keys);
  const std::int32_t origin = cohort.grid.origin;
  const auto floor = [&](std::int32_t key) { return (key - origin) / size; };
  const auto ceil = [&](std::int32_t key) { return ceil_div(key - origin, size); };
  const std::int32_t key_tiles =
      ceil_div(origin, size) + ceil(local_keys(visibility.shard, 0, visibility.lengths.kv_len).end);
  for (std::int64_t index = 0; index < cuts.tiles; ++index) {
    const WorkItem rows = cuts.tile(index);
    const auto [any, all] = sight_of_rows(spec, visibility, rows.first_row, rows.rows);
    // A tile is cut to the keys that some row sees, so those ends need no mask.
    const std::int32_t first = floor(any.begin);
    const std::int32_t last = any.empty() ? first : ceil(any.end);
    const std::int32_t first_full = all.begin == any.begin ? first : ceil(all.begin);
    const std::int32_t last_full = all.end == any.end ? last : floor(all.end);
    const std::int32_t full = any.empty() ? 0 : std::max(last_full - first_full, 0);
    description.full_tiles += spec.kv_heads * full;
    description.masked_tiles += spec.kv_heads * (last - first - full);
    description.skipped_tiles += spec.kv_heads * (key_tiles - (last - first));
  }
}

}  // namespace

WorkItem item_at(const AttentionLayer& spec, const Step& step, const Schedule& schedule,
                 std::int64_t index) {
  const std::span turns(schedule.turns, step.header->cohorts);
  return item_of(spec, schedule, owner_of(turns, &Turn::first_task, index), index);
}

Description describe(const AttentionLayer& spec, const Step& step, const Schedule& schedule,
                     std::int32_t tile_keys) {
  const Step::Header& header = *step.header;
  std::vector<SequenceDescription> sequences(header.sequences);
  for (const Cohort& cohort : std::span(schedule.cohorts, header.cohorts)) {
    if (cohort.queries == 0) continue;
    for (const Member& member : std::span(schedule.members + cohort.first_member, cohort.members)) {
      const Sequence& sequence = step.sequences[member.sequence];
      SequenceDescription& description = sequences[member.sequence];
      description.tasks += Cuts(spec, cohort).tasks();
      if (cohort.members > 1) description.shared_keys += cohort.keys.size();
      for (std::int32_t at = cohort.runs.segments.begin; at < cohort.runs.segments.end; ++at) {
        const KeyRange keys = cohort.grid.keys({at, at + 1}) & cohort.keys;
        if (!keys.empty()) description.segments.emplace_back(keys.begin, keys.end);
      }
      if (cohort.first_run + cohort.run_count < member.runs) continue;
      description.index = sequence.index;
      description.query_len = sequence.lengths.query_len;
      description.kv_len = sequence.lengths.kv_len;
      description.tile_rows = cohort.tile.rows;
      if (cohort.members > 1)
        description.tile_rows =
            std::min(description.tile_rows, description.query_len * spec.group());
      description.tile_keys = tile_keys;
      description.padded_heads = cohort.tile.padded_rows;
      description.split = member.split();
      count_tiles(spec, step.visibility(sequence, spec.listing), cohort, description);
    }
  }
  std::erase_if(sequences, [](const SequenceDescription& s) { return s.query_len == 0; });
  return {.tokens = header.tokens,
          .threads = header.workers,
          .tasks = header.totals.tasks,
          .sequences = std::move(sequences)};
}

}  // namespace octavo
