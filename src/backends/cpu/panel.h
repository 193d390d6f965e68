// Sizes that several operations share.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels.h"
#include "base/arithmetic.h"

namespace octavo::cpu {

/// The floats from one row to the next: whole cache lines, and an odd number of them, so that a
/// column spreads over all sets of L1.
constexpr int padded_stride(std::int64_t channels) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  return static_cast<int>((ceil_div(channels, kLineFloats) | 1) * kLineFloats);
}

/// The height of wide panels that hold this many rows.
inline int wide_panel_rows(const Kernels& kernels, std::int64_t rows) {
  // A panel of one vector loads more than it multiplies, so four vectors go as two and two.
  const bool halves = ceil_div(rows, kernels.lanes) == kWidePanelVectors + 1;
  return (halves ? 2 : kWidePanelVectors) * kernels.lanes;
}

inline constexpr int kScoreFloats = (kTileKeys + kSpareRows) * kMaxPanelRows;
inline constexpr int kNarrowScoreFloats = (kTileKeys + kSpareRows) * kNarrowPanelRows;

/// With more panels than this for a head, QK steps the prefetcher often enough, and PV does not.
inline constexpr int kMaxSteppingPanels = 3;

}  // namespace octavo::cpu
