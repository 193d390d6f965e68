// The row-wise operations of Octavo's own runner. They are no part of the API.
//
// Each takes [rows, channels] of one dtype with the last stride 1, and checks it before it writes.
#pragma once

#include <optional>
#include <string_view>

#include "base/check.h"
#include "schedule/dense.h"

namespace octavo::detail {

/// Checks that a weight is [outputs, inputs] with either stride 1, and that its bias fits it.
void validate_weight(const Check& check, const NamedView& weight, const NamedView& bias,
                     std::initializer_list<DType> dtypes, Dim outputs, Dim inputs);

Nonlinearity nonlinearity_named(const Check& check, std::string_view name);

void rms_norm(const View& x, const std::optional<View>& weight, float eps, NormWeight kind,
              const MutableView& out);
void activate(const View& x, std::string_view kind, const std::optional<View>& times,
              const MutableView& out);
/// `out` is float32.
void log_softmax(const View& x, const MutableView& out);

}  // namespace octavo::detail
