// The tile, segment and worker counts of the attention kernel, for each architecture.
//
// Some change a result's bits, so they are fixed in the table below and never searched for
// at run time. `scripts/test-gpu --stage sweep` measures a row for that table.
#pragma once

#include <cstdint>

#include "schedule/layer.h"

namespace octavo::cuda {

struct Tuning {
  /// A sequence with at most this many rows for each KV head gets narrow tiles.
  std::int32_t narrow_limit;
  /// A sequence that fills at most this percentage of a wide tile gets medium tiles.
  std::int32_t medium_percent;
  /// The keys of a segment, a multiple of 128. Short segments let decode fill the GPU, and long
  /// ones save prefill folds. These two change a result's bits.
  std::int32_t segment;
  std::int32_t sparse_segment;
  /// The workers, as a percentage of the thread blocks that the GPU holds at once.
  std::int32_t worker_percent;
  /// A task that takes at most one in this many parts of a worker's share is never cut.
  std::int32_t tasks_per_worker;
  /// Loading a key takes as long as multiplying it with this many rows.
  std::int32_t rows_per_load;
  /// 1 for the Hopper kernel, whose tiles are fixed, and 0 for the portable one. It changes bits
  /// too.
  std::int32_t hopper;
};

struct TableRow {
  int architecture;
  Tuning tuning;
};

// Oldest first, with the values in the order of Tuning's fields.
inline constexpr TableRow kTable[] = {
    {80, {16, 50, 512, 256, 100, 8, 64, 0}},   // Not measured.
    {90, {16, 50, 512, 256, 100, 8, 64, 0}},   // Not measured.
    {100, {16, 50, 512, 256, 100, 8, 64, 0}},  // Not measured.
    {120, {16, 50, 512, 256, 100, 8, 64, 0}},  // Not measured.
};

/// The row of an architecture, or else that of the nearest older one.
constexpr Tuning table_row(int architecture) {
  Tuning tuning = kTable[0].tuning;
  for (const TableRow& row : kTable) {
    if (row.architecture <= architecture) tuning = row.tuning;
  }
  return tuning;
}

/// That of the plan's device, without the Hopper kernel if the layer has none.
Tuning tuning_of(const StepPlan& plan);

}  // namespace octavo::cuda
