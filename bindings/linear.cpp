// linear, and the row-wise operations that the runner puts round it.

#include "octavo/linear.h"

#include "call.h"
#include "def.h"
#include "ops/dense.h"
#include "options.h"

namespace octavo::python {
namespace {

ArrayObject linear(const ArrayObject& x, const ArrayObject& weight, const OptionalArray& bias,
                   OptionalArray out) {
  Call call("linear");
  const View rows = call.input("x", x);
  const View weights = call.input("weight", weight);
  const auto biases = bias ? std::optional(call.input("bias", *bias)) : std::nullopt;
  const MutableView result = call.result("out", out, std::nullopt, [&] {
    call.check.shape("x", rows, {at_most("rows", kMaxTokens), {"in"}});
    call.check.shape("weight", weights, {at_most("out", kMaxFeatures), {"in", rows.shape[1]}});
    return empty_like(x, {rows.shape[0], weights.shape[0]});
  });
  call.run([&] { octavo::linear(rows, weights, biases, result); });
  return returned(out);
}

// Returns a new array of x's shape, which `body(x, out)` fills.
ArrayObject rowwise(Call& call, const ArrayObject& x, std::optional<DType> dtype,
                    const auto& body) {
  const View rows = call.input("x", x);
  call.check.shape("x", rows, {at_most("rows", kMaxTokens), at_most("channels", kMaxFeatures)});
  OptionalArray out;
  const MutableView result = call.result(
      "out", out, dtype, [&] { return empty_like(x, {rows.shape[0], rows.shape[1]}, dtype); });
  call.run([&] { body(rows, result); });
  return returned(out);
}

ArrayObject rms_norm(const ArrayObject& x, const ArrayObject& weight, float eps, bool unit_offset) {
  Call call("rms_norm");
  const View weights = call.input("weight", weight);
  const NormWeight kind = unit_offset ? NormWeight::kUnitOffset : NormWeight::kFactor;
  return rowwise(call, x, std::nullopt, [&](const View& rows, const MutableView& out) {
    detail::rms_norm(rows, weights, eps, kind, out);
  });
}

ArrayObject activate(const ArrayObject& x, const std::string& kind) {
  Call call("activate");
  return rowwise(call, x, std::nullopt, [&](const View& rows, const MutableView& out) {
    detail::activate(rows, kind, out);
  });
}

ArrayObject log_softmax(const ArrayObject& x) {
  Call call("log_softmax");
  return rowwise(call, x, DType::kFloat32, detail::log_softmax);
}

}  // namespace

void bind_linear(nb::module_& module) {
  module.def("linear", linear, "x"_a, "weight"_a, "bias"_a = nb::none(), nb::kw_only(),
             "out"_a = nb::none(),
             R"(Return ``x @ weight.T + bias`` on the CPU, summed in float32 and rounded once.

A row's bits ignore the other rows, their number and the threads.

``weight`` is ``[out, in]`` in float32, bfloat16 or float16. It is read in place, and either
of its strides may be 1. ``x`` is ``[rows, in]`` in the weight's dtype or float32, and ``bias``
is ``[out]`` in the weight's dtype. The result has x's dtype; ``out`` may also be float32.)");
  def(module, "_rms_norm", rms_norm, "x"_a, "weight"_a, "eps"_a, nb::kw_only(),
      "unit_offset"_a = false,
      "RMSNorm of each row, rounded as Llama's, or with ``unit_offset`` as Gemma's.");
  def(module, "_activate", activate, "x"_a, "kind"_a,
      "The activation ``kind`` of ``[rows, channels]``. An element's bits ignore its place.");
  module.def("_log_softmax", log_softmax, "x"_a, "The log-softmax of each row, in float32.");
}

}  // namespace octavo::python
