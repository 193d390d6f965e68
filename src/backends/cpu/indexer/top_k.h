// The largest few of many scores, in time that is linear in their number whatever their values.
#pragma once

#include <cstdint>
#include <span>

#include "schedule/indexer.h"

namespace octavo::cpu {

/// Fills `out` with `first + i` for the highest `ranks[i]`, in ascending order of i. Of equal
/// ranks, the earlier wins. There are at least as many ranks as places.
void top_k(std::span<const Rank> ranks, std::int32_t first, std::span<std::int32_t> out);

}  // namespace octavo::cpu
