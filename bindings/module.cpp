#include "module.h"

#include "octavo/tensor.h"
#include "plan.h"

NB_MODULE(_core, module) {
  using namespace octavo::python;
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const octavo::TypeError& wrong_type) {
      PyErr_SetString(PyExc_TypeError, wrong_type.what());
    }
  });
  module.attr("__version__") = OCTAVO_VERSION;
  bind_spec(module);
  bind_batch(module);
  nb::class_<AnyPlan> plan = bind_plan(module);
  bind_attention(module);
  bind_mla(module, plan);
  bind_indexer(module, plan);
  bind_recurrent(module, plan);
  bind_block_pool(module);
  bind_buckets(module);
  bind_runtime(module);
}
