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
  nb::class_<AnyPlan> plans = bind_plan(module);
  bind_attention(module, plans);
  bind_dense_attention(module);
  bind_merge(module);
  bind_mla(module, plans);
  bind_indexer(module, plans);
  bind_recurrent(module, plans);
  bind_linear(module);
  bind_decoder(module);
  bind_cache_layout(module);
  bind_block_pool(module);
  bind_buckets(module);
  bind_fingerprint(module);
  bind_sampling(module);
  bind_runtime(module);
}
