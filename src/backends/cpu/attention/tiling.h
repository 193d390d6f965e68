// The sizes of the CPU's tiles.
#pragma once

#include "backends/cpu/kernels.h"
#include "schedule/scheduler.h"

namespace octavo::cpu {

/// It is part of the order of sums. It is also the least that a task takes, and that is shared.
inline constexpr std::int32_t kSegmentKeys = 512;

TileShape tile_shape(const AttentionLayer& spec, std::int32_t queries);
std::int64_t most_segments(const AttentionLayer& spec, const Limits& limits);
Policy policy_of(const AttentionLayer& spec, const Limits& limits);

inline bool is_wide(const TileShape& tile) { return tile.panel_rows > kNarrowPanelRows; }

/// For a layer whose output has the dtype `out`.
const Kernels& attention_kernels(const AttentionLayer& spec, DType out);

/// The rows that a panel's scores make room for.
int panel_width(const Kernels& kernels, const TileShape& tile, int rows);

/// The most rows that a task holds.
int rows_that_fit(const AttentionLayer& spec);

}  // namespace octavo::cpu
