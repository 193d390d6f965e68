#include "plan.h"

namespace octavo::python {

void bind_recurrent(nb::module_& /*module*/, nb::class_<AnyPlan>& /*plan*/) {}

}  // namespace octavo::python
