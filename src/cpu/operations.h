// The CPU back end's operations. Their arguments have been checked, so none of them throws.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/problem.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

void run(const Problem& problem);

/// Stores the first `slots.shape[0]` tokens.
void append(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
            const View& slots, const KvScales& scales, int threads);

void merge(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
           const MutableView& lse, int threads);

}  // namespace octavo::cpu
