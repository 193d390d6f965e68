#include <nanobind/stl/pair.h>

#include <utility>
#include <vector>

#include "octavo/attention.h"
#include "options.h"

namespace octavo::python {
namespace {

struct Parts {
  static constexpr std::int64_t kMost = std::int64_t{1} << 16;

  Parts(const Check& check, const char* name, nb::handle objects, std::optional<DType> dtype) {
    check_length(check, name, objects, kMost);
    for (const nb::handle object : objects) {
      arrays.push_back(Array::input(check, {name, std::ssize(arrays)}, object, dtype));
      views.emplace_back(arrays.back().view());
    }
    if (arrays.empty()) check.fail(name, " is empty, but must hold at least one part");
  }

  std::vector<Array> arrays;
  std::vector<View> views;
};

std::pair<ArrayObject, ArrayObject> merge_states(const nb::typed<nb::sequence, ArrayObject>& outs,
                                                 const nb::typed<nb::sequence, ArrayObject>& lses,
                                                 const OptionalDType& dtype_object) {
  const Check check("merge_states");
  const auto dtype = bits_of(check, dtype_object).values;
  const Parts out_parts(check, "outs", outs, dtype);
  const Parts lse_parts(check, "lses", lses, std::nullopt);
  const Array& first = out_parts.arrays[0];
  check_stated(check, {"outs", 0}, first.view(), dtype);
  const nb::object like = outs[0];
  check.shape({"outs", 0}, first.view(),
              {kResultRows, at_most("heads", kMaxHeads), at_most("dim", kMaxMlaDim)});
  std::pair result{empty_like(like, {first.size(0), first.size(1), first.size(2)}),
                   empty_like(like, {first.size(0), first.size(1)}, DType::kFloat32)};
  const Array out = Array::output(check, "out", result.first, dtype);
  const Array lse = Array::output(check, "lse", result.second);
  {
    const Call call(like, first.view());
    octavo::merge_states(out_parts.views, lse_parts.views, out.view(), lse.view());
  }
  return result;
}

}  // namespace

void bind_merge(nb::module_& module) {
  module.def("merge_states", merge_states, "outs"_a, "lses"_a, nb::kw_only(),
             "dtype"_a = nb::none(),
             R"(Join results over disjoint sets of keys, and return ``(out, lse)`` over their union.

Each of ``outs`` is ``[tokens, heads, dim]``, and each of ``lses`` ``[tokens, heads]`` float32.
A row whose lse is -inf is not read. ``dtype`` is as in ``attention``.)");
}

}  // namespace octavo::python
