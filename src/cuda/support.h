// What the CUDA back end takes, beyond the rules of core. Each refusal names what it lacks.
#pragma once

#include <initializer_list>

#include "core/check.h"
#include "core/layer_spec.h"
#include "octavo/recurrent.h"

namespace octavo::cuda {

/// What append needs of a spec.
void validate_storage(const Check& check, const LayerSpec& spec, std::int64_t num_blocks);

/// That, and what attention needs.
void validate_spec(const Check& check, const LayerSpec& spec, std::int64_t num_blocks);

void validate_spec(const Check& check, const GatedDeltaSpec& spec);
void validate_spec(const Check& check, const Mamba2Spec& spec);
void validate_spec(const Check& check, const Conv1dSpec& spec);

/// Kernels move rows 16 bytes at a time.
void validate_rows(const Check& check, std::initializer_list<NamedView> arrays);

}  // namespace octavo::cuda
