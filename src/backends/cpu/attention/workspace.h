// The memory in which one thread works on its tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/attention/row_state.h"
#include "backends/cpu/pages.h"
#include "backends/cpu/panel.h"
#include "base/scratch.h"
#include "schedule/schedule.h"

namespace octavo::cpu {

/// Some rows of a tile, and what they see.
struct Panel {
  int first_row;
  int rows;
  int width;
  Sight sight;
};

/// One of a task's queries.
struct Query {
  const Member* member;
  std::int32_t number;  ///< In its sequence.
  std::int32_t token;
  std::int32_t position;
};

/// One thread's memory. Rows and panels are numbered through all of a task's heads.
struct Workspace {
  Workspace(const AttentionLayer& spec, const Limits& limits, std::byte* memory);

  Carver carver;

  int key_stride;    ///< Floats per packed query or staged key.
  int value_stride;  ///< Floats per staged value.
  int sum_stride;    ///< Floats per row of sums.
  int max_rows;
  int slab_panels;  ///< The most panels of a task that walks in slabs.
  int depth;        ///< Of the FoldTree's stack.

  Panel* panels;
  SoftmaxState* softmax;
  float* queries;
  /// The stack of results, each with `max_rows` rows. The top is the current segment's.
  float* sums;
  Normalizer* normalizers;
  float* scores;  ///< Of one panel, or of each panel of a task that walks in slabs.
  float* carry;   ///< Of each such panel.
  float* staged_keys;
  float* staged_values;
  float* seen_values;  ///< A tile with zeros for the keys that one query does not see.
  Query* tokens;
  std::int32_t* list;  ///< The keys of one token of a sparse step.
  ListedRow* listed_rows;
};

}  // namespace octavo::cpu
