// Picks the instruction set, once per process, and its kernels for each dtype and format.
#pragma once

#include "backends/cpu/kernels.h"
#include "backends/cpu/linear_kernels.h"
#include "backends/cpu/probes.h"
#include "backends/cpu/recurrent_kernels.h"
#include "backends/cpu/rowwise_kernels.h"
#include "base/check.h"

namespace octavo::cpu {

/// Of cpu_isa().
const KernelSet& kernel_set();
const RecurrentKernels& recurrent_kernels();
const LinearKernels& linear_kernels();
const RowwiseKernels& rowwise_kernels();
const Probes& probes();

/// Refuses a format that isa/kernel_set.cpp does not list.
void require_format(const Check& check, KvFormat format);

inline const Kernels& kernels_for(DType dtype, KvFormat format = KvFormat::kPlain) {
  const FormatKernels& set = kernel_set().formats[static_cast<int>(format)];
  if (dtype == DType::kBFloat16) return set.bfloat16;
  return dtype == DType::kFloat16 ? set.float16 : set.float32;
}

}  // namespace octavo::cpu
