// The runner's sampler on the CPU.

#include "backends/cpu/sampling.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <vector>

#include "call.h"
#include "octavo/limits.h"

namespace octavo::python {
namespace {

using DrawObject = std::tuple<std::int64_t, double, double, double>;

std::vector<int> sample(const ArrayObject& logits, const std::vector<DrawObject>& given) {
  Call call("sample");
  const View rows = call.input("logits", logits);
  call.check.rows("logits", rows, kFloatDTypes, {{"rows"}, at_most("vocabulary", kMaxFeatures)});
  if (rows.device.is_cuda() || rows.shape[1] == 0) {
    call.check.fail("logits must be on the CPU, and have a token");
  }
  std::vector<cpu::Draw> draws;
  for (const auto& [row, temperature, top_p, uniform] : given) {
    call.check.range("a draw's row", row, 0, rows.shape[0] - 1);
    const bool is_valid = temperature >= 0 && top_p > 0 && uniform >= 0 && uniform < 1;
    if (!is_valid) call.check.fail("a draw's temperature, top_p or uniform is out of range");
    draws.push_back({row, temperature, top_p, uniform});
  }
  std::vector<int> tokens(draws.size());
  call.run([&] { cpu::sample(Context(call.check), rows, draws, tokens); });
  return tokens;
}

}  // namespace

void bind_sampling(nb::module_& module) {
  module.def("_sample", sample, "logits"_a, "draws"_a,
             "Return a token for each ``(row, temperature, top_p, uniform)``, or -1 if the row's "
             "largest logit is not finite.");
}

}  // namespace octavo::python
