// What the C API's octavo_plan holds.
#pragma once

#include <optional>
#include <variant>

#include "c_api/call.h"
#include "octavo/indexer.h"
#include "octavo/mla.h"
#include "octavo/plan.h"
#include "octavo/recurrent.h"

namespace octavo::c {

/// A plan, and the step that it bound last.
template <class OwnPlan>
struct Layer {
  using Step = decltype(std::declval<OwnPlan>().bind({}, {}));

  [[nodiscard]] const Step& bound(const Call& call) const {
    if (!step) call.fail("the plan holds no step; call octavo_bind first");
    return *step;
  }

  OwnPlan plan;
  std::optional<Step> step = std::nullopt;
};

using Attention = Layer<Plan>;
using Mla = Layer<MlaPlan>;
using Indexer = Layer<IndexerPlan>;
using GatedDelta = Layer<RecurrentPlan<GatedDeltaSpec>>;
using Mamba2 = Layer<RecurrentPlan<Mamba2Spec>>;
using Conv1d = Layer<RecurrentPlan<Conv1dSpec>>;

}  // namespace octavo::c

struct octavo_plan {
  std::variant<octavo::c::Attention, octavo::c::Mla, octavo::c::Indexer, octavo::c::GatedDelta,
               octavo::c::Mamba2, octavo::c::Conv1d>
      layer;
  const char* maker;  ///< The function that made the plan, for error messages.
};
