// Turns Python arguments into views.
//
// Arrays arrive as plain objects and are never converted, so no write can go to a silent copy and
// every refusal can name its argument.
#pragma once

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

#include "core/check.h"
#include "module.h"
#include "octavo/tensor.h"

namespace octavo::python {

inline bool accept_any(PyObject* /*object*/) { return true; }

// Any object, under a name for signatures and stubs.
struct ArrayObject : nb::object {
  NB_OBJECT_DEFAULT(ArrayObject, object, "octavo._types.Array", accept_any)
};
struct IntegersObject : nb::object {
  NB_OBJECT_DEFAULT(IntegersObject, object, "octavo._types.Integers", accept_any)
};
struct DTypeObject : nb::object {
  NB_OBJECT_DEFAULT(DTypeObject, object, "octavo._types.DType", accept_any)
};

/// A view that keeps its memory alive.
class Array {
 public:
  /// With `dtype` bfloat16, a uint16 array is taken as its bits.
  static Array input(const Check& check, Name name, nb::handle object,
                     std::optional<DType> dtype = std::nullopt);
  static Array output(const Check& check, Name name, nb::handle object,
                      std::optional<DType> dtype = std::nullopt);

  /// An array, or a copy of a list. A table's rows may differ in length; -1 fills them up.
  static Array integers(const Check& check, Name name, nb::handle object, int rank = 1);

  Array(Array&&) = default;
  Array& operator=(Array&&) = default;
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() = default;

  [[nodiscard]] const MutableView& view() const { return view_; }
  [[nodiscard]] std::int64_t size(int axis) const { return view_.shape[axis]; }

 private:
  Array() = default;
  void adopt(const Check& check, Name name, std::optional<DType> dtype);

  nb::ndarray<nb::ro> array_;
  std::vector<std::int64_t> list_;
  MutableView view_;
};

/// A copy of a list or a one-dimensional array of integers.
std::vector<std::int64_t> integer_list(const Check& check, Name name, nb::handle object);

/// From a name, or a dtype of NumPy or torch.
DType dtype_of(const Check& check, nb::handle dtype);

/// A new array of the same library as `like`, and of its dtype unless `float32` is set.
ArrayObject empty_like(nb::handle like, std::initializer_list<std::int64_t> shape,
                       bool float32 = false);

}  // namespace octavo::python
