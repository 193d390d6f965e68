// The sizes of the CPU's tiles.
#pragma once

#include "core/step.h"
#include "cpu/kernels.h"

namespace octavo::cpu {

Backend backend(const LayerSpec& spec, const Limits& limits);

inline bool is_wide(const TileShape& tile) { return tile.panel_rows > kNarrowPanelRows; }

/// Whether a tile goes through the stagers.
inline bool is_staged(const LayerSpec& spec, const TileShape& tile) {
  return is_wide(tile) || is_packed(spec.kv_format);
}

/// The height of wide panels that hold this many rows.
int wide_panel_rows(const Kernels& kernels, std::int64_t rows);

/// The rows that a panel's scores make room for.
int panel_width(const Kernels& kernels, const TileShape& tile, int rows);

/// The most rows that a task holds.
int rows_that_fit(const LayerSpec& spec);

}  // namespace octavo::cpu
