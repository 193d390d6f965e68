// The attention loop: one task, from its queries to its finished rows.
#pragma once

#include <cstddef>

#include "core/schedule.h"
#include "cpu/output.h"
#include "octavo/spec.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

/// The checked arguments of one call of run.
struct Problem {
  const AttentionSpec& spec;
  const View& q;
  const View& k_cache;
  const View& v_cache;
  const View& table;
  float scale;
  Output output;
  std::byte* partials;
};

void attend(const Problem& problem, const Task& task, std::byte* workspace);

}  // namespace octavo::cpu
