// Picks the instruction set, once per process.
#pragma once

#include "cpu/kernels.h"
#include "octavo/kv_format.h"

namespace octavo::cpu {

/// The kernels of cpu_isa().
const KernelSet& kernel_set();

/// Those for one floating-point dtype.
const Kernels& kernels_for(DType dtype, KvFormat format = KvFormat::kPlain);

}  // namespace octavo::cpu
