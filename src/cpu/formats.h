// Which kernels read and write each dtype and cache format.
#pragma once

#include "cpu/dispatch.h"
#include "octavo/kv_format.h"

namespace octavo::cpu {

inline const Kernels& kernels_for(DType dtype, KvFormat format = KvFormat::kPlain) {
  const FormatKernels& set = format == KvFormat::kFp8E4M3 ? kernel_set().fp8 : kernel_set().plain;
  if (dtype == DType::kBFloat16) return set.bfloat16;
  return dtype == DType::kFloat16 ? set.float16 : set.float32;
}

}  // namespace octavo::cpu
