// The memory in which one thread works on its tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layer_spec.h"
#include "core/scratch.h"
#include "core/visibility.h"
#include "cpu/kernels.h"
#include "cpu/row_state.h"

namespace octavo::cpu {

/// Whole cache lines of floats, and an odd number, so that a column spreads over all sets of L1.
constexpr int padded_stride(std::int64_t channels) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  return static_cast<int>((ceil_div(channels, kLineFloats) | 1) * kLineFloats);
}

/// Some rows of a tile, and what they see.
struct Panel {
  int first_row;
  int rows;
  int width;
  Sight sight;
};

/// One thread's memory. Rows and panels are numbered through all of a task's heads.
struct Workspace {
  Workspace(const LayerSpec& spec, std::byte* memory);

  Carver carver;

  int key_stride;    ///< Floats per packed query or staged key.
  int value_stride;  ///< Floats per staged value or row of sums.
  int max_rows;

  Panel* panels;
  SoftmaxState* softmax;
  float* queries;
  float* sums;  ///< The weighted values of the current segment.
  Normalizer* totals;
  float* total_sums;  ///< The same, folded over the segments so far.
  float* scores;
  float* staged_keys;
  float* staged_values;
  std::int32_t* list;  ///< The keys of one token of a sparse step.
  const std::byte** listed_rows;
};

}  // namespace octavo::cpu
