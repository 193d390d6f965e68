#include "module.h"

namespace octavo::python {

void bind_buckets(nb::module_& /*module*/) {}

}  // namespace octavo::python
