// Linear, where each output's weights are contiguous.
//
// As in attention's narrow QK, a vector holds inputs of one row of weights, widened in registers.
// Each lane is one chain of multiply-adds through all inputs, and lane_sums ends them. A row of
// weights is so long that this end costs little, so any number of rows takes this one form.
//
// The outputs are cut into a few equal streams, which are read side by side: neighbouring rows of
// weights would draw little more than half of that bandwidth. A tile is some rows of x by one
// output of each stream. A panel is the next few outputs of each, and stays in L2 while all rows
// pass it.
#pragma once

#include <cstring>

#include "backends/cpu/linear/outputs.h"

namespace octavo::cpu::OCTAVO_TARGET::output_major {

// 4 rows by 3 outputs, with 3 weights and a row, are all of 16 registers, and 32 hold 6 by 4.
// Without an FMA, each product needs a register too.
inline constexpr int kTileOutputs = kRegisters == 16 ? 3 : 4;
inline constexpr int kTileRows = kRegisters == 32 ? 6 : kFused ? 4 : 3;

/// The most outputs of a panel in each stream: a whole number of vectors of results.
inline constexpr int kPanelOutputs = 16;

/// A tile's rows take so many lanes at a time, which stay in L1 while the panel passes: 24 KiB, or
/// 16 where the weights' lanes are as wide as theirs.
template <class T>
inline constexpr int kResidentLanes = sizeof(T) < sizeof(float) ? 6144 : 4096;

/// How far the prefetches lead in a stream that is read once, in address order.
inline constexpr int kLeadBytes = 8 * kCacheLine;

/// One pass of a tile's rows over a panel.
struct Pass {
  int row;
  int output;   ///< The panel's first, counted within each stream.
  int outputs;  ///< Of each stream.
  int length;   ///< Of a stream, in outputs. The last streams may end sooner.
  int number;   ///< Each of the panel's `count` passes prefetches its share of the next panel.
  int count;
};

/// The unsummed products of kRows rows with a panel. A lane of the weights is a T: a number, or a
/// BFloat16Pair. A lane of x is then a float, or such a pair.
template <class T, int kRows>
class Panel {
 public:
  /// Multiplies the first `bytes` of each output's weights.
  [[gnu::always_inline]] Panel(const Product& product, const Pass& pass, std::ptrdiff_t bytes)
      : product_(product), pass_(pass) {
    const int lines = static_cast<int>(bytes / kCacheLine);
    // One or two rows wait for memory, so L2 is near enough for them.
    const int blocks = kRows <= 2 ? 1 : (lines * kLine / ((kResidentLanes<T> / kRows) + 1)) + 1;
    const std::ptrdiff_t panel_bytes = pass.outputs * product.weight_stride;
    const std::ptrdiff_t lead = pass.count == 1 && blocks == 1
                                    ? kLeadBytes
                                    : panel_bytes + (panel_bytes / pass.count * pass.number);
    Ahead ahead{.at = reinterpret_cast<std::uintptr_t>(weights_of(0, 0)) + lead,
                .apart = pass.length * product.weight_stride,
                .pace = (kCacheLine + pass.count - 1) / pass.count};
    for (int left = blocks, first = 0; left > 0; --left) {
      const int end = first + ((lines - first) / left);
      for (int output = 0; output < pass.outputs; ++output)
        add_tile(output, first * kLine, end * kLine, ahead);
      first = end;
    }
    if (bytes % kCacheLine != 0) add_rest(lines * kLine, bytes % kCacheLine);
    for (int output = pass.outputs; output % kLanes != 0; ++output) {
      for (int i = 0; i < kSums; ++i) sums_[i][output] = splat(0);
    }
  }

  /// Of kLanes outputs.
  [[nodiscard]] Vec sums(int row, int stream, int output) const {
    return lane_sums(sums_[(row * kTileOutputs) + stream] + output);
  }

 private:
  static constexpr int kSums = kRows * kTileOutputs;
  static constexpr int kLine = kCacheLine / sizeof(T);

  /// What to prefetch next.
  struct Ahead {
    std::uintptr_t at;  ///< In the first stream.
    std::ptrdiff_t apart;
    std::ptrdiff_t pace;  ///< In bytes, for each line that is loaded.
  };

  [[nodiscard]] const float* x_of(int row) const {
    return reinterpret_cast<const float*>(product_.x + ((pass_.row + row) * product_.x_stride));
  }

  /// Past the product's end, it repeats the last output.
  [[nodiscard]] const T* weights_of(int stream, int output) const {
    const int own = at_most((stream * pass_.length) + pass_.output + output, product_.outputs - 1);
    return reinterpret_cast<const T*>(product_.weights + (own * product_.weight_stride));
  }

  /// Adds the lanes from `first` up to `end`.
  [[gnu::always_inline]] void add_tile(int output, int first, int end, Ahead& ahead) {
    constexpr int kVectors = kLine / kLanes;
    const float* x[kRows];
    const T* weights[kTileOutputs];
    Vec sums[kSums];
    unroll<kRows>([&](int r) { x[r] = x_of(r); });
    unroll<kTileOutputs>([&](int j) { weights[j] = weights_of(j, output); });
    if (first == 0) {
      unroll<kSums>([&](int i) { sums[i] = splat(0); });
    } else {
      unroll<kSums>([&](int i) { sums[i] = sums_[i][output]; });
    }
    for (std::ptrdiff_t line = first; line < end; line += kLine, ahead.at += ahead.pace) {
      unroll<kVectors>([&](int v) {
        const std::ptrdiff_t lane = line + (v * kLanes);
        Vec weight[kTileOutputs];
        unroll<kTileOutputs>([&](int j) {
          if (j * kVectors / kTileOutputs == v) Prefetcher::prefetch(ahead.at + (j * ahead.apart));
          weight[j] = load_in_one_register(weights[j] + lane);
        });
        unroll<kRows>([&](int r) {
          const Vec row = load(x[r] + lane);
          unroll<kTileOutputs>(
              [&](int j) { add_products<T>(sums[(r * kTileOutputs) + j], row, weight[j]); });
        });
      });
    }
    unroll<kSums>([&](int i) { sums_[i][output] = sums[i]; });
  }

  /// Adds the last `bytes` of each output, which fill no line. Their copy ends in zeros, as x does.
  [[gnu::always_inline]] void add_rest(int first, std::ptrdiff_t bytes) {
    for (int i = 0; i < pass_.outputs * kTileOutputs; ++i) {
      const int stream = i % kTileOutputs;
      const int output = i / kTileOutputs;
      T rest[kLine] = {};
      std::memcpy(rest, weights_of(stream, output) + first, bytes);
      for (int lane = 0; lane * std::ptrdiff_t{sizeof(T)} < bytes; lane += kLanes) {
        const Vec weight = load(rest + lane);
        for (int r = 0; r < kRows; ++r) {
          add_products<T>(sums_[(r * kTileOutputs) + stream][output], load(x_of(r) + first + lane),
                          weight);
        }
      }
    }
  }

  const Product product_;
  const Pass pass_;
  Vec sums_[kSums][kPanelOutputs];
};

template <class T, class Lane, int kRows>
[[gnu::noinline]] void multiply_panel(const Product& product, const Pass& pass) {
  const Panel<Lane, kRows> panel(product, pass, product.inputs * std::ptrdiff_t{sizeof(T)});
  for (int stream = 0; stream < kTileOutputs; ++stream) {
    const int first = (stream * pass.length) + pass.output;
    const int outputs = at_most(pass.outputs, product.outputs - first);
    for (int j = 0; j < outputs; j += kLanes) {
      for (int r = 0; r < kRows; ++r)
        store_outputs<T>(product, pass.row + r, first + j, outputs - j, panel.sums(r, stream, j));
    }
  }
}

template <class T, class Lane = T>
void multiply(const Product& product) {
  Pass pass{};
  pass.length = (product.outputs + kTileOutputs - 1) / kTileOutputs;
  pass.count = (product.rows + kTileRows - 1) / kTileRows;
  // Each panel reads all of x again, so many rows want a wide one, if L2 holds it and the next.
  const bool wide =
      kLanes == kPanelOutputs || (pass.count > 8 && product.inputs * sizeof(T) <= 4096);
  for (; pass.output < pass.length; pass.output += pass.outputs) {
    pass.outputs = at_most(pass.length - pass.output, wide ? kPanelOutputs : kPanelOutputs / 2);
    pass.row = 0;
    for (pass.number = 0; pass.number < pass.count; ++pass.number) {
      // The passes share the rows evenly, as a tile of one row would leave the FMAs waiting.
      const int rows = (product.rows - pass.row) / (pass.count - pass.number);
      with_constant<kTileRows>(rows, [&](auto constant) {
        multiply_panel<T, Lane, decltype(constant)::value>(product, pass);
      });
      pass.row += rows;
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET::output_major
