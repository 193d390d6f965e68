// Linear, where each input's weights are contiguous.
//
// As in attention's PV, a vector holds neighbouring outputs and x is broadcast. Each output is one
// chain of multiply-adds through all inputs, however the loops are cut.
#pragma once

#include <cstring>

#include "backends/cpu/linear/outputs.h"

namespace octavo::cpu::OCTAVO_TARGET::input_major {

// The same registers as output_major's tile.
inline constexpr int kTileRows = kFused ? 6 : 4;
inline constexpr int kTileVectors = 2;
inline constexpr int kStrip = kTileVectors * kLanes;
static_assert(kOutputStep % kStrip == 0);

/// The most inputs that a tile takes before it stores its sums.
inline constexpr int kDepth = 64;
/// The sums of a panel, for all rows.
inline constexpr int kPanelSums = kProductRows * kOutputStep;

/// `depth` rows of kStrip weights.
struct Strip {
  const std::byte* at;
  std::ptrdiff_t stride;
  int depth;
};

template <class T, int kRows>
[[gnu::flatten]] void add_tile(const std::byte* x_at, std::ptrdiff_t x_stride, Strip strip,
                               Vec* kept) {
  const float* x[kRows];
  Vec sums[kRows * kTileVectors];
  unroll<kRows>([&](int r) { x[r] = reinterpret_cast<const float*>(x_at + (r * x_stride)); });
  unroll<kRows * kTileVectors>([&](int i) { sums[i] = kept[i]; });
  for (std::ptrdiff_t input = 0; input < strip.depth; ++input) {
    const auto* from = reinterpret_cast<const T*>(strip.at + (input * strip.stride));
    Vec weight[kTileVectors];
    unroll<kTileVectors>([&](int v) { weight[v] = load(from + (v * kLanes)); });
    unroll<kRows>([&](int r) {
      const Vec row = splat(x[r][input]);
      unroll<kTileVectors>(
          [&](int v) { add_product(sums[(r * kTileVectors) + v], row, weight[v]); });
    });
  }
  unroll<kRows * kTileVectors>([&](int i) { kept[i] = sums[i]; });
}

/// Adds the products of a strip with all rows to their sums.
template <class T>
void add_strip(const Product& product, int input, int output, int depth, Vec* sums) {
  Strip strip{product.weights + (input * product.weight_stride) + (output * sizeof(T)),
              product.weight_stride, depth};
  T padded[kDepth][kStrip];
  if (const int left = product.outputs - output; left < kStrip) {
    std::memset(padded, 0, sizeof padded);
    for (int i = 0; i < depth; ++i)
      std::memcpy(padded[i], strip.at + (i * strip.stride), left * sizeof(T));
    strip = {reinterpret_cast<const std::byte*>(padded), sizeof padded[0], depth};
  }
  for (int row = 0; row < product.rows; row += kTileRows) {
    with_constant<kTileRows>(product.rows - row, [&](auto rows) {
      add_tile<T, decltype(rows)::value>(
          product.x + (row * product.x_stride) + (input * sizeof(float)), product.x_stride, strip,
          sums + (row * kTileVectors));
    });
  }
}

template <class T>
void multiply(const Product& product) {
  const int depth = product.rows > 2 * kTileRows ? kDepth : 8;
  const int width = kPanelSums / product.rows / kStrip * kStrip;
  const int strip_sums = product.rows * kTileVectors;
  Vec sums[kPanelSums / kLanes];  // [strip][row][vector]
  for (int first = 0; first < product.outputs; first += width) {
    const int outputs = at_most(product.outputs - first, width);
    const int strips = (outputs + kStrip - 1) / kStrip;
    std::memset(sums, 0, strips * strip_sums * sizeof(Vec));
    for (int input = 0; input < product.inputs; input += depth) {
      for (int strip = 0; strip < strips; ++strip) {
        add_strip<T>(product, input, first + (strip * kStrip),
                     at_most(product.inputs - input, depth), sums + (strip * strip_sums));
      }
    }
    for (int row = 0; row < product.rows; ++row) {
      for (int j = 0; j < outputs; j += kLanes) {
        store_outputs<T>(
            product, row, first + j,
            sums[(j / kStrip * strip_sums) + (row * kTileVectors) + (j % kStrip / kLanes)]);
      }
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET::input_major
