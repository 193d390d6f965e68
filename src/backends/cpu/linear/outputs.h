// The last step of both forms of linear.
#pragma once

#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/linear_kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {

constexpr int at_most(int value, int most) { return value < most ? value : most; }

/// Adds the bias to one row's sums from `output` on, and stores up to `left` of them.
template <class T>
[[gnu::always_inline]] inline void store_outputs(const Product& product, int row, int output,
                                                 int left, Vec sums) {
  if (product.bias != nullptr)
    sums += load_up_to(reinterpret_cast<const T*>(product.bias) + output, left);
  std::byte* const out = product.out + (row * product.out_stride);
  if (product.out_is_float) return store_up_to(sums, reinterpret_cast<float*>(out) + output, left);
  store_up_to(sums, reinterpret_cast<T*>(out) + output, left);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
