// Picks the instruction set, once per process.
#pragma once

#include "cpu/kernels.h"

namespace octavo::cpu {

/// The kernels of cpu_isa().
const KernelSet& kernel_set();

}  // namespace octavo::cpu
