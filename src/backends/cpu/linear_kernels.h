// What an instruction set supplies to linear.
//
// This header is compiled with every instruction set's flags, so it holds no code.
#pragma once

#include <cstddef>

namespace octavo::cpu {

/// Tasks share the outputs in steps of this many: a cache line of results, or more.
inline constexpr int kOutputStep = 32;

/// The most rows of one Product.
inline constexpr int kProductRows = 192;

/// Some rows of x, times the weights of some outputs. Strides are in bytes.
struct Product {
  const std::byte* x;  ///< As LinearKernel::pack leaves it, with zeros to the end of a cache line.
  std::ptrdiff_t x_stride;
  const std::byte* weights;
  std::ptrdiff_t weight_stride;  ///< The one that is not 1.
  const std::byte* bias;         ///< Or null.
  std::byte* out;
  std::ptrdiff_t out_stride;
  bool out_is_float;  ///< Or else it has the weights' type.
  int rows;
  int inputs;
  int outputs;
};

struct LinearKernel {
  /// Copies a row of x, with `packed_bytes` for each channel.
  void (*pack)(const std::byte* from, float* to, int count);
  int packed_bytes;
  void (*multiply)(const Product& product);
};

/// The kernels for one type of x and one of the weights.
struct LinearForms {
  LinearKernel output_major;  ///< Each output's weights are contiguous, as in torch's Linear.
  LinearKernel input_major;   ///< Each input's weights are contiguous, as in GPT-2.
};

struct LinearKernels {
  /// By the weights' DType, and then by whether x is float32.
  LinearForms forms[3][2];
};

}  // namespace octavo::cpu
