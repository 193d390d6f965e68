// The checked arguments of one call of run.
#pragma once

#include "core/access.h"
#include "core/step.h"
#include "cpu/formats.h"
#include "cpu/output.h"
#include "octavo/plan.h"

namespace octavo::cpu {

struct Problem {
  const LayerSpec& spec;
  const View& q;
  const View& k_cache;
  const View& v_cache;
  const View& table;
  const std::optional<View>& indices;
  float scale;
  const RunOptions& options;
  Output output;
  const Step& step;
  const Kernels& kernels = attention_kernels(spec, output.dtype());

  /// What turns a product of a query and a stored key into a score.
  [[nodiscard]] float score_scale(std::int64_t kv_head) const {
    return scale * scale_of(options.kv_scales.k, kv_head) * kernels.gain;
  }

  /// Writes a live row, once all of its segments are folded. So a sink counts once.
  void finish(std::int64_t token, std::int64_t q_head, Normalizer total,
              const float* values) const {
    output.write(token, q_head, total, values,
                 scale_of(options.kv_scales.v, q_head / spec.group()) * kernels.gain,
                 options.sinks ? float_at(*options.sinks, q_head) : kMinusInfinity);
  }
};

}  // namespace octavo::cpu
