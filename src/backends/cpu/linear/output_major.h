// Linear, where each output's weights are contiguous.
//
// As in attention's narrow QK, a vector holds inputs of one row of weights, widened in registers.
// Each lane is one chain of multiply-adds through all inputs, and lane_sums ends them. A row of
// weights is so long that this end costs little, so any number of rows takes this one form.
//
// The outputs are cut into kStreams equal runs, which are read side by side: neighbouring rows of
// weights draw little more than half of the bandwidth that four long streams do. A panel is the
// next few outputs of each stream, and stays in L2 while all rows of x pass it.
#pragma once

#include <cstring>

#include "backends/cpu/linear/outputs.h"

namespace octavo::cpu::OCTAVO_TARGET::output_major {

// 6 rows by 2 outputs, with 2 weights, a row and the constant that widens, are all of 16 registers.
// 32 registers hold 6 by 4. Without an FMA, each product needs a register too.
inline constexpr int kTileRows = kFused ? 6 : 4;
template <int kRows>
inline constexpr int kTileOutputs = kRegisters == 16 && kRows > 2 ? 2 : kStreams;

/// A panel's outputs in each stream: a whole number of vectors of results.
inline constexpr int kPanelOutputs = kLanes < 8 ? 8 : kLanes;

/// A tile's rows take so many lanes at a time, which stay in L1 while the panel passes: 24 KiB.
inline constexpr int kResidentLanes = 6144;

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
    // One or two rows use each vector of x for four outputs, so L2 is near enough for them.
    const int blocks = kRows <= 2 ? 1 : (lines * kLine / (kResidentLanes / kRows + 1)) + 1;
    const std::ptrdiff_t panel_bytes = kPanelOutputs * product.weight_stride;
    const std::ptrdiff_t lead = pass.count == 1 && blocks == 1
                                    ? kLeadBytes
                                    : panel_bytes + (panel_bytes / pass.count * pass.number);
    Ahead ahead{.at = reinterpret_cast<std::uintptr_t>(weights_of(0, 0)) + lead,
                .apart = pass.length * product.weight_stride,
                .pace = (kCacheLine + pass.count - 1) / pass.count};
    for (int left = blocks, first = 0; left > 0; --left) {
      const int count = (lines - first) / left;
      for (int output = 0; output < pass.outputs; ++output, ahead.at += count * ahead.pace) {
        for (int stream = 0; stream < kStreams; stream += kOutputs)
          add_tile(stream, output, first * kLine, (first + count) * kLine, ahead);
      }
      first += count;
    }
    if (bytes % kCacheLine != 0) add_rest(lines * kLine, bytes % kCacheLine);
    for (int output = pass.outputs; output % kLanes != 0; ++output) {
      for (int i = 0; i < kRows * kStreams; ++i)
        sums_[i / kStreams][i % kStreams][output] = splat(0);
    }
  }

  /// Of kLanes outputs.
  [[nodiscard]] Vec sums(int row, int stream, int output) const {
    return lane_sums(sums_[row][stream] + output);
  }

 private:
  static constexpr int kOutputs = kTileOutputs<kRows>;
  static constexpr int kLine = kCacheLine / sizeof(T);

  /// What a tile prefetches, in each stream that it reads.
  struct Ahead {
    std::uintptr_t at;  ///< In the first stream.
    std::ptrdiff_t apart;
    std::ptrdiff_t pace;  ///< In bytes for each line that it loads.
  };

  [[nodiscard]] const float* x_of(int row) const {
    return reinterpret_cast<const float*>(product_.x + ((pass_.row + row) * product_.x_stride));
  }

  /// Past the product's end, it repeats the last output.
  [[nodiscard]] const T* weights_of(int stream, int output) const {
    const int own = at_most((stream * pass_.length) + pass_.output + output, product_.outputs - 1);
    return reinterpret_cast<const T*>(product_.weights + (own * product_.weight_stride));
  }

  /// Adds the lanes from `first` to `end` of one output in each of kOutputs streams.
  [[gnu::always_inline]] void add_tile(int stream, int output, int first, int end, Ahead ahead) {
    constexpr int kVectors = kLine / kLanes;
    const float* x[kRows];
    const T* weights[kOutputs];
    Vec sums[kRows * kOutputs];
    unroll<kRows>([&](int r) { x[r] = x_of(r); });
    unroll<kOutputs>([&](int j) { weights[j] = weights_of(stream + j, output); });
    const auto kept = [&](int i) -> Vec& {
      return sums_[i / kOutputs][stream + (i % kOutputs)][output];
    };
    if (first == 0) {
      unroll<kRows * kOutputs>([&](int i) { sums[i] = splat(0); });
    } else {
      unroll<kRows * kOutputs>([&](int i) { sums[i] = kept(i); });
    }
    ahead.at += stream * ahead.apart;
    for (std::ptrdiff_t line = first; line < end; line += kLine, ahead.at += ahead.pace) {
      unroll<kVectors>([&](int v) {
        unroll<kOutputs>([&](int j) {
          if (j * kVectors / kOutputs == v) Prefetcher::prefetch(ahead.at + (j * ahead.apart));
        });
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

  /// Adds the last `bytes` of each output, which fill no line. Their copy ends in zeros, as x does.
  [[gnu::always_inline]] void add_rest(int first, std::ptrdiff_t bytes) {
    for (int i = 0; i < pass_.outputs * kStreams; ++i) {
      const int stream = i % kStreams;
      const int output = i / kStreams;
      T rest[kLine] = {};
      std::memcpy(rest, weights_of(stream, output) + first, bytes);
      for (int lane = 0; lane * std::ptrdiff_t{sizeof(T)} < bytes; lane += kLanes) {
        const Vec weight = load(rest + lane);
        for (int r = 0; r < kRows; ++r)
          add_products<T>(sums_[r][stream][output], load(x_of(r) + first + lane), weight);
      }
    }
  }

  const Product product_;
  const Pass pass_;
  Vec sums_[kRows][kStreams][kPanelOutputs];
};

template <class T, class Lane, int kRows>
[[gnu::noinline]] void multiply_panel(const Product& product, const Pass& pass) {
  const Panel<Lane, kRows> panel(product, pass, product.inputs * std::ptrdiff_t{sizeof(T)});
  for (int stream = 0; stream < kStreams; ++stream) {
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
  pass.length = (product.outputs + kStreams - 1) / kStreams;
  pass.count = (product.rows + kTileRows - 1) / kTileRows;
  for (; pass.output < pass.length; pass.output += kPanelOutputs) {
    pass.outputs = at_most(pass.length - pass.output, kPanelOutputs);
    pass.row = 0;
    for (pass.number = 0; pass.number < pass.count; ++pass.number) {
      // The passes share the rows evenly: 8 rows are 4 and 4, as 2 would leave the FMAs waiting.
      const int rows = (product.rows - pass.row) / (pass.count - pass.number);
      with_constant<kTileRows>(rows, [&](auto constant) {
        multiply_panel<T, Lane, decltype(constant)::value>(product, pass);
      });
      pass.row += rows;
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET::output_major
