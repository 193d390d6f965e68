// The sizes of the CPU's tiles.
#pragma once

#include "core/step.h"
#include "cpu/kernels.h"
#include "octavo/spec.h"

namespace octavo::cpu {

Backend backend(const AttentionSpec& spec);

inline bool is_wide(const TileShape& tile) { return tile.panel_rows > kNarrowPanelRows; }

/// The rows that a panel's scores make room for.
int panel_width(const Kernels& kernels, const TileShape& tile, int rows);

/// The most rows that a task holds.
int rows_that_fit(const AttentionSpec& spec);

}  // namespace octavo::cpu
