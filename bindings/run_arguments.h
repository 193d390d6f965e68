// The arguments that `attention` and `Binding.run` share.
#pragma once

#include <optional>

#include "arguments.h"
#include "octavo/plan.h"

namespace octavo::python {

struct RunArguments {
  /// Without `out_object`, it makes an output in the kind of `q_object`.
  RunArguments(const Check& check, nb::handle q_object, nb::handle k_object, nb::handle v_object,
               const std::optional<ArrayObject>& out_object, std::optional<DType> dtype)
      : q(Array::input(check, "q", q_object, dtype)),
        k_cache(Array::input(check, "k_cache", k_object, dtype)),
        v_cache(Array::input(check, "v_cache", v_object, dtype)),
        result(out_object ? *out_object
                          : empty_like(q_object, {q.size(0), q.size(1), v_cache.size(3)})),
        out(Array::output(check, "out", result, dtype)) {}

  void set_lse(const Check& check, nb::handle object) {
    options.lse = lse.emplace(Array::output(check, "lse", object)).view();
  }

  Array q;
  Array k_cache;
  Array v_cache;
  ArrayObject result;
  Array out;
  std::optional<Array> lse;
  RunOptions options;
};

}  // namespace octavo::python
