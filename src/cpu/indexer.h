// The indexer of sparse attention: scores with the wide QK kernel, and then a top-k.
#pragma once

#include <cstddef>

#include "core/step.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

/// The checked arguments of one call of run.
struct IndexerProblem {
  const LayerSpec& spec;
  const View& q;
  const View& weights;
  const View& k_cache;
  const View& table;
  const MutableView& out;
  const Step& step;
};

/// The scratch in which scores wait for their top-k.
std::size_t score_bytes(const Limits& limits);

void select_keys(const IndexerProblem& problem);

}  // namespace octavo::cpu
