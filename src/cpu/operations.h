// The CPU back end's operations. Their arguments have been checked, so none of them throws.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "core/store.h"
#include "cpu/problem.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

void run(const Problem& problem);

/// Stores the first `slots.shape[0]` tokens.
void append(const LayerSpec& spec, std::initializer_list<Store> stores, const View& slots,
            int threads);

void merge(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
           const MutableView& lse, int threads);

}  // namespace octavo::cpu
