// The product of a model's linear layer, on the CPU.
#pragma once

#include <optional>

#include "octavo/tensor.h"

namespace octavo {

/// `out = x weight^T + bias`, summed in float32 and rounded once.
///
/// A row's bits ignore the other rows, their number and the threads. They do depend on which of the
/// weight's strides is 1.
///
/// @param x       [rows, in], in the weight's dtype or float32, with the last stride 1.
/// @param weight  [out, in], float32, bfloat16 or float16, with either stride 1. It is not copied.
/// @param bias    [out], in the weight's dtype.
/// @param out     [rows, out], in x's dtype or float32, with the last stride 1.
/// @throws std::invalid_argument (or TypeError) before it writes.
void linear(const View& x, const View& weight, const std::optional<View>& bias,
            const MutableView& out);

}  // namespace octavo
