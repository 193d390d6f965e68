#include "octavo/linear.h"

#include <utility>

#include "operations.h"

namespace octavo::fuzz {

bool linear(Source& source) {
  const DType dtype = source.dtype();
  const auto own_or_float = [&](DType own) { return source.one_in(4) ? DType::kFloat32 : own; };
  const std::int64_t rows = source.size({1, 2, 5, 8, 13, 200});
  const std::int64_t inputs = source.size({0, 1, 19, 64, rows > 13 ? 3 : 1601});
  const std::int64_t outputs = source.size({1, 7, 32, 101});
  const View x = source.array(own_or_float(dtype), {rows, inputs});
  const bool input_major = source.one_in(2);
  View weight =
      input_major ? source.array(dtype, {inputs, outputs}) : source.array(dtype, {outputs, inputs});
  if (input_major) {
    std::swap(weight.shape[0], weight.shape[1]);
    std::swap(weight.strides[0], weight.strides[1]);
  }
  const auto bias = source.maybe([&] { return View(source.array(dtype, {outputs})); });
  octavo::linear(x, weight, bias, source.array(own_or_float(x.dtype), {rows, outputs}));
  return rows > 0 && inputs > 0 && outputs > 0;
}

}  // namespace octavo::fuzz
