// Picks the instruction set, once per process.
#pragma once

#include "cpu/kernels.h"
#include "cpu/recurrent/kernels.h"

namespace octavo::cpu {

/// The kernels of cpu_isa().
const KernelSet& kernel_set();
const RecurrentKernels& recurrent_kernels();

}  // namespace octavo::cpu
