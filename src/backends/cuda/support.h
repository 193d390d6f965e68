// What the CUDA back end takes, beyond the rules of every device. Each refusal names what it lacks.
#pragma once

#include <initializer_list>

#include "base/check.h"
#include "schedule/layer.h"

namespace octavo::cuda {

/// What append needs.
void validate_storage(const Check& check, const AttentionLayer& spec, std::int64_t num_blocks);

void validate_layer(const Check& check, const StepPlan& plan);

/// Kernels move rows 16 bytes at a time, but those of an integer cache 4.
void validate_rows(const Check& check, std::initializer_list<NamedView> arrays);
void validate_caches(const Check& check, const AttentionLayer& spec, const View& k_cache,
                     const View& v_cache);

}  // namespace octavo::cuda
