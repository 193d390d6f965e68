// What an instruction set supplies to the row-wise operations. Each kernel takes one row of `count`
// elements, and treats its last, partial vector like the others.
//
// This header is compiled with every instruction set's flags, so it holds no code.
#pragma once

#include <cstddef>

#include "schedule/row_functions.h"

namespace octavo::cpu {

/// For one element type. `times` may be null.
struct RowKernels {
  void (*rms_norm)(const std::byte* x, const std::byte* weight, float eps, NormWeight kind,
                   std::byte* out, int count);
  void (*activate)(const std::byte* x, Nonlinearity function, const std::byte* times,
                   std::byte* out, int count);
  void (*rotate)(std::byte* x, const std::byte* cos, const std::byte* sin, int count);
  void (*add)(const std::byte* from, std::byte* to, int count);
  void (*log_softmax)(const std::byte* x, float* out, int count);
  /// The first of the largest elements, or -1 if that is not finite or any element is NaN.
  int (*argmax)(const std::byte* x, int count);
  /// `out = exp((x - x[top]) * scale)`, where `top` is the argmax.
  void (*weights)(const std::byte* x, int top, float scale, float* out, int count);
};

struct RowwiseKernels {
  RowKernels by_dtype[3];
};

}  // namespace octavo::cpu
