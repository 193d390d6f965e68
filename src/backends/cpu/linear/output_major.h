// Linear, where each output's weights are contiguous.
//
// As in attention's narrow QK, a vector holds channels of one row of weights, widened in registers.
// Each lane is one chain of multiply-adds through all inputs, and lane_sums ends them. Any number
// of rows takes this one form, so no tile's shape changes a bit.
#pragma once

#include <cstring>

#include "backends/cpu/linear/outputs.h"

namespace octavo::cpu::OCTAVO_TARGET::output_major {

// 6 rows by 2 outputs, with 2 weights, a row and the constant that widens, are all of 16 registers.
// 32 registers hold 6 by 4. Without an FMA, each product needs a register too.
inline constexpr int kTileRows = kFused ? 6 : 4;
template <int kRows>
inline constexpr int kTileOutputs = at_most((kRegisters - 2) / (kRows + 1), 4);

/// A panel's weights stay in L2 while all rows pass.
inline constexpr int kPanelOutputs = 48;
static_assert(kOutputStep % kPanelOutputs == 0);

/// So many lanes of each of a tile's rows stay in L1 while the panel passes: 18 KiB in all.
inline constexpr int kDepth = 768;

/// A lane of a weight is a T: a number, or a BFloat16Pair. A lane of x is a float or such a pair.
template <class T, int kRows>
class Panel {
 public:
  Panel(const Product& product, int row, int output)
      : x_(product.x + (row * product.x_stride)),
        x_stride_(product.x_stride),
        weights_(product.weights + (output * product.weight_stride)),
        weight_stride_(product.weight_stride),
        outputs_(at_most(product.outputs - output, kPanelOutputs)) {}

  /// Sets the sums to the products over the first `bytes` of each output's weights.
  [[gnu::always_inline]] void multiply(std::ptrdiff_t bytes) {
    const int in_lines = static_cast<int>(bytes / kCacheLine * kLine);
    int first = 0;
    do {
      for (int output = 0; output < outputs_; output += kOutputs)
        add_tile(output, first, at_most(in_lines - first, kDepth));
    } while ((first += kDepth) < in_lines);
    if (bytes % kCacheLine != 0) add_rest(in_lines, bytes % kCacheLine);
    for (int output = outputs_; output % kLanes != 0; ++output)
      unroll<kRows>([&](int r) { sums_[r][output] = splat(0); });
  }

  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] Vec sums(int row, int output) const { return lane_sums(sums_[row] + output); }

 private:
  static constexpr int kOutputs = kTileOutputs<kRows>;
  static constexpr int kLine = kCacheLine / sizeof(T);

  [[nodiscard]] const float* x_of(int row) const {
    return reinterpret_cast<const float*>(x_ + (row * x_stride_));
  }
  [[nodiscard]] const T* weights_of(int output) const {
    return reinterpret_cast<const T*>(weights_ + (at_most(output, outputs_ - 1) * weight_stride_));
  }

  [[gnu::always_inline]] void add_tile(int output, int first, int count) {
    const float* x[kRows];
    const T* weights[kOutputs];
    Vec sums[kRows * kOutputs];
    unroll<kRows>([&](int r) { x[r] = x_of(r); });
    unroll<kOutputs>([&](int j) { weights[j] = weights_of(output + j); });
    const auto kept = [&](int i) -> Vec& { return sums_[i / kOutputs][output + (i % kOutputs)]; };
    if (first == 0) {
      unroll<kRows * kOutputs>([&](int i) { sums[i] = splat(0); });
    } else {
      unroll<kRows * kOutputs>([&](int i) { sums[i] = kept(i); });
    }
    for (std::ptrdiff_t line = first; line < first + count; line += kLine) {
      unroll<kOutputs>([&](int j) {
        Prefetcher::prefetch(reinterpret_cast<std::uintptr_t>(weights[j] + line) +
                             (2 * kOutputs * weight_stride_));
      });
      unroll<kLine / kLanes>([&](int v) {
        const std::ptrdiff_t lane = line + (v * kLanes);
        Vec weight[kOutputs];
        unroll<kOutputs>([&](int j) { weight[j] = load(weights[j] + lane); });
        unroll<kRows>([&](int r) {
          const Vec row = load(x[r] + lane);
          unroll<kOutputs>(
              [&](int j) { add_products<T>(sums[(r * kOutputs) + j], row, weight[j]); });
        });
      });
    }
    unroll<kRows * kOutputs>([&](int i) { kept(i) = sums[i]; });
  }

  // The weights that fill no whole line. Their copy ends in zeros, as x does.
  [[gnu::noinline]] void add_rest(int first, std::ptrdiff_t bytes) {
    for (int output = 0; output < outputs_; ++output) {
      T rest[kLine] = {};
      std::memcpy(rest, weights_of(output) + first, bytes);
      for (int lane = 0; lane * std::ptrdiff_t{sizeof(T)} < bytes; lane += kLanes) {
        for (int r = 0; r < kRows; ++r)
          add_products<T>(sums_[r][output], load(x_of(r) + first + lane), load(rest + lane));
      }
    }
  }

  const std::byte* x_;
  std::ptrdiff_t x_stride_;
  const std::byte* weights_;
  std::ptrdiff_t weight_stride_;
  int outputs_;
  Vec sums_[kRows][kPanelOutputs];
};

template <class T, class Lane, int kRows>
[[gnu::noinline]] void multiply_panel(const Product& product, int row, int output) {
  Panel<Lane, kRows> panel(product, row, output);
  panel.multiply(product.inputs * std::ptrdiff_t{sizeof(T)});
  for (int r = 0; r < kRows; ++r) {
    for (int j = 0; j < panel.outputs(); j += kLanes)
      store_outputs<T>(product, row + r, output + j, panel.sums(r, j));
  }
}

template <class T, class Lane = T>
void multiply(const Product& product) {
  const int tiles = (product.rows + kTileRows - 1) / kTileRows;
  for (int output = 0; output < product.outputs; output += kPanelOutputs) {
    for (int tile = 0; tile < tiles; ++tile) {
      const int row = product.rows * tile / tiles;
      with_constant<kTileRows>((product.rows * (tile + 1) / tiles) - row, [&](auto rows) {
        multiply_panel<T, Lane, decltype(rows)::value>(product, row, output);
      });
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET::output_major
