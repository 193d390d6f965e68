// Switches and probes for Octavo's own tests and benchmarks. They are no part of the API.
#pragma once

#include <cstdint>
#include <span>

#include "octavo/plan.h"

namespace octavo::detail {

struct PlanAccess {
  /// Gives every request a single segment, which changes its bits.
  static void disable_split(Plan& plan) { plan.split_ = false; }
};

/// Reads every cache line of `data` on all threads, in 4 or 8 streams each.
void read_memory(std::span<const float> data, int streams);

/// Does this many flops on registers and on all threads, as fast as the dtype can be multiplied.
void multiply_registers(std::int64_t flops, bool bfloat16);

}  // namespace octavo::detail
