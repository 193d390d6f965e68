// The checked arguments of one call of run.
#pragma once

#include "backends/cpu/attention/output.h"
#include "backends/cpu/attention/tiling.h"
#include "backends/cpu/step.h"
#include "base/access.h"

namespace octavo::cpu {

struct Problem : Attend {
  explicit Problem(const Attend& operation) : Attend(operation) {}

  const AttentionLayer& spec = step.layer<AttentionLayer>();
  const HostStep host{step};
  const Output output{out, options.lse};
  const Kernels& kernels = attention_kernels(spec, out.dtype);

  /// What turns a product of a query and a stored key into a score.
  [[nodiscard]] float score_scale(std::int64_t kv_head) const {
    return scale * scale_of(options.kv_scales.k, kv_head) * kernels.gain;
  }

  /// Writes a live row, once all of its segments are folded. So a sink counts once.
  void finish(std::int64_t token, std::int64_t q_head, Normalizer total, float* values) const {
    if (kernels.rotate_back != nullptr && !total.empty())
      kernels.rotate_back(values, static_cast<int>(spec.v_dim()));
    output.write(token, q_head, total, values,
                 scale_of(options.kv_scales.v, q_head / spec.group()) * kernels.gain,
                 options.sinks ? float_at(*options.sinks, q_head) : kMinusInfinity);
  }
};

}  // namespace octavo::cpu
