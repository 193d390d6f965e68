// Linear, where each input's weights are contiguous.
//
// As in attention's PV, a vector holds neighbouring outputs and x is broadcast. Each output is one
// chain of multiply-adds through all inputs, however the loops are cut. A panel is some outputs,
// whose sums wait in memory, and a block is some of its inputs.
#pragma once

#include <cstring>

#include "backends/cpu/linear/outputs.h"

namespace octavo::cpu::OCTAVO_TARGET::input_major {

// A tile is some rows by a strip of outputs. 6 by 2 vectors, with 2 weights, a factor and the
// constant that widens, are all of 16 registers. Without an FMA, each product needs one too.
inline constexpr int kTileRows = kFused ? 6 : 4;
inline constexpr int kTileVectors = 2;
inline constexpr int kStrip = kTileVectors * kLanes;

/// Up to so many rows read the weights in place, in wide panels and blocks of kStreamedInputs, so
/// that each input is a long stream.
inline constexpr int kStreamedRows = 2 * kTileRows;
inline constexpr int kStreamedInputs = 8;

/// More rows read a copy of each block, which stays in L1. In place, a stride that is a power of
/// two would put the whole block into a few sets of the cache.
inline constexpr int kCopiedOutputs = 64;
inline constexpr int kCopiedBytes = 16 << 10;

inline constexpr int kPanelSums = kProductRows * kCopiedOutputs;

struct Block {
  const std::byte* weights;
  std::ptrdiff_t stride;
  int input;
  int inputs;
  int strips;
  std::uintptr_t next;  ///< The next block's weights, to prefetch.
};

/// Adds a block's products with kRows rows to their sums, which are [strip][row][vector].
template <class T, int kRows>
[[gnu::flatten, gnu::noinline]] void add_tiles(const Product& product, int row, Block block,
                                               Vec* kept) {
  const std::ptrdiff_t weight_stride = product.weight_stride;
  const float* x[kRows];
  unroll<kRows>([&](int r) {
    x[r] = reinterpret_cast<const float*>(product.x + ((row + r) * product.x_stride)) + block.input;
  });
  for (int strip = 0; strip < block.strips; ++strip, kept += kRows * kTileVectors) {
    Vec sums[kRows * kTileVectors];
    unroll<kRows * kTileVectors>([&](int i) { sums[i] = kept[i]; });
    const std::byte* weights = block.weights + (strip * sizeof(T[kStrip]));
    const std::uintptr_t next = block.next + (strip * sizeof(T[kStrip]));
    for (std::ptrdiff_t input = 0; input < block.inputs; ++input) {
      Prefetcher::prefetch(next + (input * weight_stride));
      const auto* from = reinterpret_cast<const T*>(weights + (input * block.stride));
      Vec weight[kTileVectors];
      unroll<kTileVectors>([&](int v) { weight[v] = load(from + (v * kLanes)); });
      unroll<kRows>([&](int r) {
        const Vec factor = splat(x[r][input]);
        unroll<kTileVectors>(
            [&](int v) { add_product(sums[(r * kTileVectors) + v], factor, weight[v]); });
      });
    }
    unroll<kRows * kTileVectors>([&](int i) { kept[i] = sums[i]; });
  }
}

/// A panel that ends within a strip must be `copied`, which fills that strip up with zeros.
template <class T>
void multiply_panel(const Product& product, int output, int outputs, bool copied) {
  constexpr int kCopiedInputs = kCopiedBytes / sizeof(T[kCopiedOutputs]);
  const int depth = copied ? kCopiedInputs : kStreamedInputs;
  const int strips = (outputs + kStrip - 1) / kStrip;
  const int row_sums = strips * kTileVectors;
  const int tiles = (product.rows + kTileRows - 1) / kTileRows;
  // Calls `body(first row, rows)` for each tile. The tiles share the rows evenly.
  const auto for_each_tile = [&](const auto& body) {
    for (int row = 0, left = tiles; left > 0; --left) {
      const int rows = (product.rows - row) / left;
      body(row, rows);
      row += rows;
    }
  };
  Vec sums[kPanelSums / kLanes];  // [tile][strip][row][vector]
  alignas(kCacheLine) T copy[kCopiedInputs][kCopiedOutputs];
  std::memset(sums, 0, product.rows * row_sums * sizeof(Vec));
  if (outputs % kStrip != 0) std::memset(copy, 0, sizeof copy);

  for (int input = 0; input < product.inputs; input += depth) {
    Block block{.weights = product.weights + (input * product.weight_stride) + (output * sizeof(T)),
                .stride = product.weight_stride,
                .input = input,
                .inputs = at_most(product.inputs - input, depth),
                .strips = strips,
                .next = 0};
    block.next = reinterpret_cast<std::uintptr_t>(block.weights) + (block.inputs * block.stride);
    if (copied) {
      for (int i = 0; i < block.inputs; ++i)
        std::memcpy(copy[i], block.weights + (i * block.stride), outputs * sizeof(T));
      block.weights = reinterpret_cast<const std::byte*>(copy);
      block.stride = sizeof copy[0];
    }
    for_each_tile([&](int row, int rows) {
      with_constant<kTileRows>(rows, [&](auto constant) {
        add_tiles<T, decltype(constant)::value>(product, row, block, sums + (row * row_sums));
      });
    });
  }

  const Vec* next = sums;
  for_each_tile([&](int row, int rows) {
    for (int strip = 0; strip < strips; ++strip) {
      for (int i = 0; i < rows * kTileVectors; ++i, ++next) {
        const int j = (strip * kStrip) + (i % kTileVectors * kLanes);
        if (j < outputs)
          store_outputs<T>(product, row + (i / kTileVectors), output + j, outputs - j, *next);
      }
    }
  });
}

template <class T>
void multiply(const Product& product) {
  for (int output = 0, outputs = 0; output < product.outputs; output += outputs) {
    const int left = product.outputs - output;
    const bool copied = product.rows > kStreamedRows || left < kStrip;
    outputs = copied ? at_most(left, kCopiedOutputs)
                     : at_most(left, kPanelSums / product.rows) / kStrip * kStrip;
    multiply_panel<T>(product, output, outputs, copied);
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET::input_major
