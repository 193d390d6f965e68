// Reading a bound step.
#pragma once

#include <cstdint>

#include "cuda/kernels/kernel.h"
#include "cuda/step.h"

namespace octavo::cuda {

/// Whether the scratch holds a step of this plan, whose tokens fit in `rows`. If not, all of them
/// are padding.
OCTAVO_DEVICE bool is_usable(Step::Header* header, std::uint64_t plan, std::int64_t rows) {
  if (header->seal.plan != plan) return false;
  if (header->tokens <= rows) return true;
  if (ptx::thread_index() == 0)
    report(&header->seal, {.kind = Fault::kTooFewRows, .value = header->tokens, .bound = rows});
  return false;
}

/// The last request whose `start` is at or before `index`. A warp tries 32 at a time, since each
/// round waits for memory.
template <std::int64_t Request::* kStart>
OCTAVO_DEVICE const Request& owner_of(const Step& step, std::int64_t index) {
  const Request* first = step.requests;
  for (std::int32_t count = step.header->sequences; count > 1;) {
    const std::int32_t stride = ceil_div(count, kLanes);
    std::int32_t found = lane_index() * stride;
    if (found >= count || first[found].*kStart > index) found = 0;
    OCTAVO_UNROLL
    for (int mask = 1; mask < kLanes; mask *= 2)
      found = std::max(found, ptx::shuffle_xor(found, mask));
    first += found;
    count = std::min(stride, count - found);
  }
  return *first;
}

}  // namespace octavo::cuda
