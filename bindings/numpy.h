// Results that are small arrays of metadata.
#pragma once

#include <nanobind/ndarray.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "module.h"
#include "octavo/cache_layout.h"

namespace octavo::python {

template <class T, class Stored>
auto numpy_copy(std::vector<Stored>& values, std::initializer_list<std::size_t> shape) {
  static_assert(sizeof(T) == sizeof(Stored));
  return nb::ndarray<nb::numpy, T>(values.data(), shape).cast(nb::rv_policy::copy);
}

inline auto to_numpy(BlockTable table) {
  return numpy_copy<std::int32_t>(
      table.pages, {static_cast<std::size_t>(table.rows), static_cast<std::size_t>(table.columns)});
}

}  // namespace octavo::python
