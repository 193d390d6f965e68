// The CPU back end of the recurrent layers. Every argument has been validated.
#pragma once

#include "octavo/recurrent.h"
#include "recurrent/step.h"

namespace octavo::cpu {

recurrent::Parts parts_of(const GatedDeltaSpec& spec);
recurrent::Parts parts_of(const Mamba2Spec& spec);
recurrent::Parts parts_of(const Conv1dSpec& spec);

void run(const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in, const MutableView& state,
         const MutableView& out, const recurrent::Step& step);
void run(const Mamba2Spec& spec, const Mamba2Spec::Inputs& in, const MutableView& state,
         const MutableView& out, const recurrent::Step& step);
void run(const Conv1dSpec& spec, const Conv1dSpec::Inputs& in, const MutableView& state,
         const MutableView& out, const recurrent::Step& step);

}  // namespace octavo::cpu
