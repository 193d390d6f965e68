// Which kernels read and write each dtype and cache format.
#pragma once

#include "core/layer_spec.h"
#include "cpu/dispatch.h"
#include "octavo/kv_format.h"

namespace octavo::cpu {

inline const FormatKernels& kernels_for(KvFormat format) {
  const KernelSet& set = kernel_set();
  switch (format) {
    case KvFormat::kFp8E4M3:
      return set.fp8;
    case KvFormat::kNvfp4:
      return set.nvfp4;
    case KvFormat::kFp8DsMla:
      return set.fp8_ds_mla;
    case KvFormat::kPlain:
      break;
  }
  return set.plain;
}

inline const Kernels& kernels_for(DType dtype, KvFormat format = KvFormat::kPlain) {
  const FormatKernels& set = kernels_for(format);
  if (dtype == DType::kBFloat16) return set.bfloat16;
  return dtype == DType::kFloat16 ? set.float16 : set.float32;
}

/// Values are paired this many channels at a time. Shorter rows keep their exact weights.
inline constexpr int kMinPairedChannels = 32;

inline const Kernels& attention_kernels(const LayerSpec& spec, DType out) {
  const bool may_round = out == DType::kBFloat16 && spec.kv_format == KvFormat::kPlain &&
                         spec.v_dim() >= kMinPairedChannels;
  return may_round ? kernel_set().all_bfloat16 : kernels_for(spec.dtype, spec.kv_format);
}

}  // namespace octavo::cpu
