#include "octavo/plan.h"

#include "bound_step.h"
#include "core/validate.h"
#include "cuda/operations.h"
#include "octavo/runtime.h"

namespace octavo {

template <class Spec, class Result>
BasicPlan<Spec, Result>::BasicPlan(const Spec& spec, const Limits& limits)
    : spec_(spec), limits_(limits) {
  const Check check("Plan");
  validate_spec(check, spec);
  validate_limits(check, limits);
  if (limits.device.is_cuda()) limits_ = cuda::resolve(check, spec, limits);
  limits_.max_threads = limits_.max_threads.value_or(num_threads());
}

template <class Spec, class Result>
std::size_t BasicPlan<Spec, Result>::scratch_bytes() const {
  return BoundStep::scratch_bytes(spec_, limits_);
}

template <class Spec, class Result>
Result BasicPlan<Spec, Result>::bind(std::span<std::byte> scratch, const Batch& batch) const {
  return Result({.spec = spec_,
                 .limits = limits_,
                 .scratch = BoundStep::bind(Check("bind", limits_.device), spec_, limits_, scratch,
                                            batch, split_),
                 .table = batch.block_table});
}

template class BasicPlan<AttentionSpec, Binding>;
template class BasicPlan<MlaSpec, MlaBinding>;
template class BasicPlan<IndexerSpec, IndexerBinding>;

}  // namespace octavo
