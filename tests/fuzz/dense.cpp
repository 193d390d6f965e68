// The operations of a model's other layers.

#include "ops/dense.h"

#include <cstdlib>
#include <utility>

#include "backends/cpu/sampling.h"
#include "c_api.h"
#include "octavo/linear.h"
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
  const MutableView out = source.array(own_or_float(x.dtype), {rows, outputs});
  if (source.one_in(4)) {
    const octavo_linear_args args{0, to_c(x), to_c(weight), to_c(bias), to_c(out)};
    check(octavo_linear(sized(source, args), nullptr));
  } else {
    octavo::linear(x, weight, bias, out);
  }
  return rows > 0 && inputs > 0 && outputs > 0;
}

bool rowwise(Source& source) {
  const DType dtype = source.dtype();
  const std::int64_t rows = source.size({1, 3}), channels = source.size({1, 7, 64, 300, 1601});
  const View x = source.array(dtype, {rows, channels});
  const MutableView out = source.array(dtype, {rows, channels});
  const View weight = source.array(dtype, {channels});
  detail::rms_norm(x, weight, source.twist(1e-6F), static_cast<NormWeight>(source.number(0, 1)),
                   out);
  detail::activate(
      x, source.pick<const char*>({"silu", "gelu", "gelu_tanh", "sigmoid", "softplus", "tanh"}),
      out);
  detail::log_softmax(x, source.array(DType::kFloat32, {rows, channels}));
  if (x.shape[0] == 0 || x.shape[1] == 0) return false;

  // Its binding checks the draws, so only the logits are hostile here.
  const cpu::Draw draw{.row = 0,
                       .temperature = source.pick<double>({0, 1e-300, 0.7, 1e300}),
                       .top_p = source.pick<double>({1, 0.9, 1e-300}),
                       .uniform = source.pick<double>({0, 0.4, 1 - 0x1p-53})};
  int token = 0;
  const Check check("sample");
  cpu::sample(Context(check), x, {&draw, 1}, {&token, 1});
  if (token >= x.shape[1]) std::abort();
  return true;
}

}  // namespace octavo::fuzz
