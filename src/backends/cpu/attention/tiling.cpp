#include "backends/cpu/attention/tiling.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/attention/output.h"
#include "backends/cpu/attention/workspace.h"
#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "base/arithmetic.h"
#include "schedule/shared_prefixes.h"

namespace octavo::cpu {
namespace {

// A tile's queries and sums are read once per tile of keys, so they get half of a small L2.
constexpr std::int64_t kRowBytes = 256 << 10;
constexpr std::int64_t kMaxRows = 480;

// The room for partials: a part for each step, and a part for each thread.
constexpr std::int64_t kPartialsBytes = 20 << 20;
constexpr std::int64_t kPartialsBytesPerThread = 96 << 10;

std::int64_t max_partials(const AttentionLayer& spec, const Limits& limits) {
  const std::int64_t threads = limits.max_threads.value_or(1);
  std::int64_t segments = most_segments(spec, limits);
  if (const auto& left = spec.variant.window.left)
    segments = std::min(segments, ceil_div(*left + limits.max_tokens, kSegmentKeys) + 1);
  if (segments == 1 || (threads == 1 && limits.max_seqs == 1)) return 0;
  return std::min(limits.max_tokens * spec.q_heads * segments,
                  (kPartialsBytes + (threads * kPartialsBytesPerThread)) /
                      static_cast<std::int64_t>(Partial::bytes(spec)));
}

}  // namespace

const Kernels& attention_kernels(const AttentionLayer& spec, DType out) {
  // Values are paired this many channels at a time. Shorter rows keep their exact weights.
  constexpr int kMinPairedChannels = 32;
  if (out == DType::kBFloat16 && spec.v_dim() >= kMinPairedChannels)
    return kernel_set().formats[static_cast<int>(spec.kv_format)].all_bfloat16;
  return kernels_for(spec.dtype, spec.kv_format);
}

TileShape tile_shape(const AttentionLayer& spec, std::int32_t queries) {
  const Kernels& kernels = attention_kernels(spec, spec.dtype);
  const std::int64_t rows = (spec.sparse() ? 1 : queries) * spec.group();
  const int max_rows = rows_that_fit(spec);
  TileShape tile;
  if (rows < kernels.min_wide_rows) {
    tile.rows = static_cast<std::int32_t>(rows);
    tile.panel_rows = kNarrowPanelRows;
    // All heads if they fit, since a token-major cache is read fastest in whole tokens.
    tile.max_heads = static_cast<std::int32_t>(std::min(
        spec.kv_heads, max_rows / round_up(std::max<std::int64_t>(rows, 1), kNarrowPanelRows)));
  } else {
    tile.panel_rows = wide_panel_rows(kernels, rows);
    const std::int64_t even = round_up(ceil_div(rows, ceil_div(rows, max_rows)), tile.panel_rows);
    tile.rows = static_cast<std::int32_t>(std::min(even, rows));
    tile.max_heads = 1;
  }
  // Each KV head may list its own blocks, and then shares nothing with the others.
  if (spec.listing.block > 0) tile.max_heads = 1;
  tile.row_step = is_wide(tile) ? kernels.lanes : kNarrowPanelRows;
  const auto last_panel = static_cast<int>(rows % tile.panel_rows);
  tile.padded_rows = last_panel == 0 ? 0 : panel_width(kernels, tile, last_panel) - last_panel;
  return tile;
}

std::int64_t most_segments(const AttentionLayer& spec, const Limits& limits) {
  return std::max<std::int64_t>(
      ceil_div(spec.sparse() ? spec.listing.most_keys(limits.max_kv_len) : limits.max_kv_len,
               kSegmentKeys),
      1);
}

// docs/cpu.md says how these costs were measured.
Policy policy_of(const AttentionLayer& spec, const Limits& limits) {
  return {.tasks_per_worker = 16,
          .start_cost = 150'000,
          .least_cost = 600'000,
          .rows_per_load = 2.6F,
          .keys_per_row = 14,
          .keys_per_partial = 8,
          .max_partials = max_partials(spec, limits),
          .max_runs = kMaxKvLen};
}

Needs needs_of(const AttentionLayer& layer, const Limits& limits) {
  return {.shared_bytes = max_partials(layer, limits) * Partial::bytes(layer),
          .workspace_bytes = Workspace(layer, limits, nullptr).carver.bytes()};
}

void schedule_attention(const HostStep& step) {
  const StepPlan& plan = step.bound.plan;
  const auto& spec = get<AttentionLayer>(plan.layer);
  Policy policy = policy_of(spec, plan.limits);
  if (!plan.split) policy.max_partials = 0;
  find_cohorts(spec, step, step.bound.table, step.schedule,
               {.segment_keys = kSegmentKeys,
                .full_rows = rows_that_fit(spec),
                .max_partials = policy.max_partials});
  for (Cohort& cohort : std::span(step.schedule.cohorts, step.header->cohorts))
    cohort.tile = tile_shape(spec, cohort.queries);
  step.header->totals = cut_into_tasks(spec, step, step.schedule, policy);
  // A tile that has been cut may need other panels.
  for (Cohort& cohort : std::span(step.schedule.cohorts, step.header->cohorts)) {
    if (is_wide(cohort.tile))
      cohort.tile.panel_rows =
          wide_panel_rows(kernels_for(spec.dtype, spec.kv_format), cohort.tile.rows);
  }
}

int panel_width(const Kernels& kernels, const TileShape& tile, int rows) {
  return is_wide(tile) ? round_up(rows, kernels.lanes)
                       : static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
}

// The same for every instruction set, and a whole number of its panels.
int rows_that_fit(const AttentionLayer& spec) {
  const std::int64_t rows =
      kRowBytes / ((spec.head_dim + spec.v_dim()) * std::int64_t{sizeof(float)});
  return static_cast<int>(std::clamp<std::int64_t>(rows, kMaxPanelRows, kMaxRows) / kMaxPanelRows *
                          kMaxPanelRows);
}

}  // namespace octavo::cpu
