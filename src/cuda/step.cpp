#include "cuda/step.h"

#include <algorithm>

#include "core/step.h"
#include "cuda/tiling.h"

namespace octavo::cuda {
namespace {

// A batch that needs more than this has rows enough for every worker without splitting.
constexpr std::int64_t kPartialsBudget = std::int64_t{128} << 20;

// Starting a task takes some microseconds of dependent loads, so there are few. With fewer still,
// the last ones would run alone, and too few blocks cannot use all of the bandwidth.
constexpr double kTasksPerWorker = 3;

// An H100 multiplies some 100 rows by a key, with mma.sync, in the time that it takes to load it.
constexpr std::int64_t kRowsPerLoad = 64;

// The most that any request of the plan has, or 0 if none is split.
std::int64_t most_segments(const LayerSpec& spec, const Limits& limits) {
  // A window may start anywhere in a tile.
  const std::int64_t keys =
      spec.sparse() ? spec.topk : limits.max_kv_len + head_size(spec).tile_keys();
  const std::int64_t segments = std::min<std::int64_t>(keys / kMinSegment, kMaxSegments);
  return segments > 1 ? segments : 0;
}

std::int64_t max_partials(const LayerSpec& spec, const Limits& limits) {
  const std::int64_t tokens = std::min(limits.max_tokens, limits.max_seqs * kMaxSplitQueries);
  return std::min(tokens * spec.q_heads * most_segments(spec, limits),
                  kPartialsBudget / (spec.v_dim() * std::int64_t{sizeof(float)}));
}

}  // namespace

Step::Step(const LayerSpec& layer, const Limits& limits, Carver carver)
    : spec(layer),
      num_blocks(static_cast<std::int32_t>(limits.num_blocks)),
      max_tokens(static_cast<std::int32_t>(limits.max_tokens)),
      max_kv_len(static_cast<std::int32_t>(limits.max_kv_len)),
      workers(static_cast<std::int32_t>(limits.max_threads.value_or(1))),
      columns(ceil_div(spec.shard.local(limits.max_kv_len), spec.block_size)),
      policy{.tasks_per_worker = kTasksPerWorker,
             .rows_per_load = kRowsPerLoad,
             .max_partials = max_partials(spec, limits)},
      plan(hash_of_plan(spec, limits)),
      header(carver.take<Header>(1)),
      requests(carver.take<Request>(limits.max_seqs)),
      marks(carver.take<Mark>(max_tokens)),
      owners(carver.take<std::int32_t>(max_tokens)),
      slots(carver.take<std::int32_t>(max_tokens)),
      pages(carver.take<std::int32_t>(limits.max_seqs * columns)),
      claims(carver, max_tokens),
      lists(carver.take<std::int32_t>(max_tokens * spec.topk)),
      list_lengths(carver.take<std::int32_t>(spec.sparse() ? max_tokens : 0)),
      partial_normalizers(carver.take<Normalizer>(policy.max_partials)),
      partial_values(carver.take<float>(policy.max_partials * spec.v_dim())),
      workspaces(carver.take<float>(
          most_segments(spec, limits) > 0 ? workers * kAttendThreads * kThreadStateFloats : 0)),
      bytes(carver.bytes()) {}

}  // namespace octavo::cuda
