// The row-wise operations of Octavo's own runner. They are no part of the API.
//
// Each takes [rows, channels] of one dtype with the last stride 1, and checks it before it writes.
#pragma once

#include <optional>
#include <string_view>

#include "base/check.h"
#include "schedule/dense.h"

namespace octavo::detail {

void validate_norm(const Check& check, const NamedView& weight, float eps, DType dtype,
                   std::int64_t channels);

Nonlinearity nonlinearity_named(const Check& check, std::string_view name);

void rms_norm(const View& x, const View& weight, float eps, NormWeight kind,
              const MutableView& out);
void activate(const View& x, std::string_view kind, const MutableView& out);
/// `out` is float32.
void log_softmax(const View& x, const MutableView& out);

}  // namespace octavo::detail
