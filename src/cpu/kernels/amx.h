// The amx path shares all but a few kernels with avx512_bf16.
#pragma once

#include "cpu/kernels.h"

namespace octavo::cpu::amx {

/// `set`, with its wide bfloat16 kernels on AMX. Only a processor that has the path may call this.
KernelSet with_amx(KernelSet set);

}  // namespace octavo::cpu::amx
