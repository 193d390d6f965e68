// What the bindings know of torch. Octavo itself never imports it.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "base/check.h"
#include "module.h"

namespace octavo::python {

/// The module of this name, if the program has imported it.
nb::handle imported(nb::handle name);

/// The torch module, if `object` is one of its tensors.
nb::handle torch_of(nb::handle object);

/// Refuses a tensor that requires grad or has a tangent. Octavo would silently drop its derivative.
void refuse_derivatives(const Check& check, Name name, nb::handle tensor);

/// Returns a tensor's DLPack description, which is valid while both `tensor` and `exported` live.
/// Only torch before 2.10 needs `exported`. A lazily negated tensor is refused.
nb::dlpack::dltensor describe_tensor(const Check& check, Name name, nb::handle tensor,
                                     nb::object& exported);

/// Tells autograd that these tensors were written, so that it refuses a backward pass through them.
void increment_versions(const nb::list& tensors);

/// A tensor's address, shape and strides, unchecked. Empty if this torch has no quick way to them.
std::optional<nb::dlpack::dltensor> describe_quickly(nb::handle tensor);

}  // namespace octavo::python
