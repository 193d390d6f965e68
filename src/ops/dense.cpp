#include "ops/dense.h"

#include <cmath>
#include <string>
#include <utility>

#include "base/access.h"
#include "octavo/limits.h"
#include "octavo/linear.h"
#include "schedule/backend.h"

namespace octavo {
namespace {

constexpr std::pair<std::string_view, Nonlinearity> kNonlinearities[] = {
    {"silu", Nonlinearity::kSilu},          {"gelu", Nonlinearity::kGelu},
    {"gelu_tanh", Nonlinearity::kGeluTanh}, {"sigmoid", Nonlinearity::kSigmoid},
    {"softplus", Nonlinearity::kSoftplus},  {"tanh", Nonlinearity::kTanh}};

// Checks x, and an `out` of its shape and of `dtype`.
void validate_rowwise(const Check& check, const View& x, const View& out, DType dtype) {
  check.rows("x", x, kFloatDTypes,
             {at_most("rows", kMaxTokens), at_most("channels", kMaxFeatures)});
  check.rows("out", out, {dtype}, {{"rows", x.shape[0]}, {"channels", x.shape[1]}});
  check.output("out", out, {{"x", x}});
}

}  // namespace

void linear(const View& x, const View& weight, const std::optional<View>& bias,
            const MutableView& out) {
  const Check check("linear", x.device);
  check.rows("x", x, kFloatDTypes, {at_most("rows", kMaxTokens), at_most("in", kMaxFeatures)});
  const std::initializer_list<DType> own = {x.dtype};
  check.unaligned().array("weight", weight, x.dtype == DType::kFloat32 ? kFloatDTypes : own,
                          {at_most("out", kMaxFeatures), {"in", x.shape[1]}});
  if (!is_output_major(weight) && weight.strides[0] != 1 && weight.shape[0] > 1) {
    check.fail("weight has strides [", weight.strides[0], ", ", weight.strides[1],
               "], but one of them must be 1");
  }
  if (bias) check.unaligned().rows("bias", *bias, {weight.dtype}, {{"out", weight.shape[0]}});
  check.rows("out", out, {x.dtype, DType::kFloat32},
             {{"rows", x.shape[0]}, {"out", weight.shape[0]}});
  check.output("out", out, {{"x", x}, {"weight", weight}, {"bias", bias}});
  const Linear::Part part{weight, bias, out};
  backend_of(check).run(Context(check), Linear{x, {&part, 1}});
}

void detail::validate_norm(const Check& check, const NamedView& weight, float eps, DType dtype,
                           std::int64_t channels) {
  check.unaligned().rows(weight.name, weight.view, {dtype}, {{"channels", channels}});
  if (!(std::isfinite(eps) && eps >= 0))
    check.fail("the eps of ", weight.name, " is ", eps, ", but must be finite and at least 0");
}

Nonlinearity detail::nonlinearity_named(const Check& check, std::string_view name) {
  for (const auto& [known, function] : kNonlinearities) {
    if (name == known) return function;
  }
  std::string names;
  for (const auto& [known, function] : kNonlinearities)
    names += (names.empty() ? "" : ", ") + std::string(known);
  check.fail("the activation is '", name, "', but must be one of ", names);
}

void detail::rms_norm(const View& x, const View& weight, float eps, NormWeight kind,
                      const MutableView& out) {
  const Check check("rms_norm", x.device);
  validate_rowwise(check, x, out, x.dtype);
  validate_norm(check, {"weight", weight}, eps, x.dtype, x.shape[1]);
  check.output("out", out, {{"weight", weight}});
  backend_of(check).run(Context(check),
                        RmsNorm{with_head_axis(x), weight, eps, kind, with_head_axis(out)});
}

void detail::activate(const View& x, std::string_view kind, const MutableView& out) {
  const Check check("activate", x.device);
  validate_rowwise(check, x, out, x.dtype);
  backend_of(check).run(Context(check), Activate{x, nonlinearity_named(check, kind), {}, out});
}

void detail::log_softmax(const View& x, const MutableView& out) {
  const Check check("log_softmax", x.device);
  validate_rowwise(check, x, out, DType::kFloat32);
  backend_of(check).run(Context(check), LogSoftmax{x, out});
}

}  // namespace octavo
