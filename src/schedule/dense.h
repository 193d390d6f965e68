// The operations of a model that take each row alone, as a Backend receives them. A row's bits
// ignore the other rows.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "octavo/tensor.h"
#include "schedule/row_functions.h"

namespace octavo {

/// `out = x weight^T + bias`, for several weights that take the same x.
struct Linear {
  struct Part {
    View weight;  ///< [out, in]. The parts have one dtype and one order of strides.
    std::optional<View> bias;
    MutableView out;
  };

  View x;
  std::span<const Part> parts;
};

/// Whether each output's weights are contiguous. If not, each input's are.
inline bool is_output_major(const View& weight) {
  return weight.strides[1] == 1 || weight.shape[1] <= 1;
}

/// `out = x / sqrt(mean(x^2) + eps) * weight`, over each head of x, [rows, heads, channels].
struct RmsNorm {
  View x;
  View weight;
  float eps;
  NormWeight kind;
  MutableView out;  ///< It may be x.
};

/// `out = function(x) * times`, with the function's value rounded to x's dtype first.
struct Activate {
  View x;
  Nonlinearity function;
  std::optional<View> times;
  MutableView out;  ///< It may be x.
};

/// `x = x cos + (-x[half:], x[:half]) sin`, with each product rounded to x's dtype.
struct Rotate {
  MutableView x;  ///< [rows, heads, channels]
  View cos;       ///< [rows, channels]
  View sin;
};

/// `to += from`.
struct AddRows {
  View from;
  MutableView to;
};

/// `to = from[rows]`, or else `to = from`.
struct CopyRows {
  View from;
  std::optional<View> rows;
  MutableView to;
};

struct LogSoftmax {
  View x;
  MutableView out;  ///< float32
};

}  // namespace octavo
