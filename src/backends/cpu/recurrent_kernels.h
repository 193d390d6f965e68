// What an instruction set supplies to the recurrent layers. All of it works on floats, in whole
// vectors: the drivers widen the inputs and pad what is ragged.
//
// This header is compiled with every instruction set's flags, so it holds no code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo::cpu {

/// One head's state.
struct Matrix {
  float* at;
  std::ptrdiff_t stride;
};

/// A ScanToken's arrays hold a multiple of this many floats. Inputs are filled up with zeros.
inline constexpr int kTokenPadding = 32;

/// One token of one head, in the terms of Scan.
struct ScanToken {
  float* query;
  float* key;
  float* value;
  float* out;
  float* channel_decays;  ///< Only for a decay of each key channel, where `decay` is 1.
  float* decayed_key;     ///< The key times those.
  float decay;
  float rate;
};

/// One head's rows in an array of the caller's, from some token on. They are only prefetched.
struct RowsAhead {
  std::uintptr_t first;
  std::ptrdiff_t stride;
  std::ptrdiff_t bytes;
};

/// Tokens that follow one another. The kernel may overwrite their values.
struct ScanBlock {
  Matrix start;  ///< Every token but the last steps it in place.
  Matrix end;    ///< Receives the last token's state. It may be the start.
  int rows;
  int columns;
  const ScanToken* tokens;
  int count;
  float skip;                   ///< Mamba2's D.
  std::uintptr_t state_ahead;   ///< The state that is needed next, to prefetch.
  const RowsAhead* rows_ahead;  ///< [arrays_ahead]: the next block's inputs and outputs.
  int arrays_ahead;
};

struct ScanKernel {
  void (*run)(const ScanBlock& block);
  /// A block's sizes are multiples of these.
  int row_step;
  int column_step;
};

/// One token of a block of channels. Rows are `stride` floats apart.
struct ConvWindow {
  const float* const* inputs;  ///< [width] rows, oldest first.
  const float* weights;        ///< [width] rows, and then the bias.
  int stride;
  int width;
  int channels;
  bool silu;
};

struct RecurrentKernels {
  ScanKernel delta_scan;  ///< See ScanLayer::delta.
  /// The same with a decay for each key channel. It takes the same sizes.
  void (*channel_delta_scan)(const ScanBlock& block);
  ScanKernel plain_scan;

  /// It may read and write to the end of the last vector.
  void (*convolve)(const ConvWindow& window, float* out);

  /// These take a token's arrays with their padding, which `count` includes.
  float (*sum_squares)(const float* x, int count);
  void (*scale)(float* x, int count, float factor);
  /// Turns the logarithms in `channel_decays` into the decays, and fills `decayed_key`.
  void (*prepare_decays)(const ScanToken& token, int count);
};

}  // namespace octavo::cpu
