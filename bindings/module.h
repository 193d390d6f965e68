// The parts of the extension, each in a file of its own.
#pragma once

#include <nanobind/nanobind.h>

namespace octavo::python {

namespace nb = nanobind;
using nb::literals::operator""_a;

struct AnyPlan;

void bind_spec(nb::module_& module);
void bind_batch(nb::module_& module);
nb::class_<AnyPlan> bind_plan(nb::module_& module);
void bind_attention(nb::module_& module, nb::class_<AnyPlan>& plans);
void bind_dense_attention(nb::module_& module);
void bind_merge(nb::module_& module);
void bind_mla(nb::module_& module, nb::class_<AnyPlan>& plans);
void bind_indexer(nb::module_& module, nb::class_<AnyPlan>& plans);
void bind_recurrent(nb::module_& module, nb::class_<AnyPlan>& plans);
void bind_linear(nb::module_& module);
void bind_decoder(nb::module_& module);
void bind_cache_layout(nb::module_& module);
void bind_block_pool(nb::module_& module);
void bind_buckets(nb::module_& module);
void bind_fingerprint(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_runtime(nb::module_& module);

}  // namespace octavo::python
