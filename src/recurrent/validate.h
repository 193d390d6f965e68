// The rules that the recurrent layers' arguments must meet, whichever back end runs them.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "octavo/recurrent.h"

namespace octavo::recurrent {

void validate_spec(const Check& check, const GatedDeltaSpec& spec);
void validate_spec(const Check& check, const Mamba2Spec& spec);
void validate_spec(const Check& check, const Conv1dSpec& spec);
void validate_limits(const Check& check, const RecurrentLimits& limits);

/// Checks all of a batch that is not padding, as far as the host can read it, except for clashes
/// between slots. Returns the tightest limits that are known to admit it.
RecurrentLimits validate_batch(const Check& check, const RecurrentLimits& limits,
                               const Batch& batch);

/// Whether the host can read all that tells which slots a batch reads and writes.
bool slots_on_host(const Batch& batch);

/// What a run writes, and the least that it must have room for.
struct Outputs {
  View state;
  View out;
  View scratch;
  std::int64_t slots;
  std::int64_t tokens;
};

void validate_run(const Check& check, const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in,
                  const Outputs& outputs);
void validate_run(const Check& check, const Mamba2Spec& spec, const Mamba2Spec::Inputs& in,
                  const Outputs& outputs);
void validate_run(const Check& check, const Conv1dSpec& spec, const Conv1dSpec::Inputs& in,
                  const Outputs& outputs);

}  // namespace octavo::recurrent
