// Matrices in registers, as tensor cores lay them out among the lanes of a warp.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/kernel.h"

namespace octavo::cuda {

/// The results of a product. Of each 8 rows, a thread has row `lane / 4`, and of each 8 columns,
/// column `2 * (lane % 4)` and the next.
template <int kRows, int kColumns>
struct Fragments {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / 4;

  OCTAVO_DEVICE float& operator()(int row, int column) {
    return at[row / 2][column / 2][(row % 2 * 2) + (column % 2)];
  }

  /// Calls `body(element, column)` along one of the thread's rows.
  template <class Body>
  OCTAVO_DEVICE void each(int row, const Body& body) {
    OCTAVO_UNROLL
    for (int column = 0; column < kOwnColumns; ++column) body((*this)(row, column), column);
  }

  OCTAVO_DEVICE void scale_rows(const float (&factors)[kOwnRows]) {
    OCTAVO_UNROLL
    for (int row = 0; row < kOwnRows; ++row)
      each(row, [&](float& element, int) { element *= factors[row]; });
  }

  // Where the thread's own rows and columns lie among the warp's.
  OCTAVO_DEVICE static int first_row() { return lane_index() / 4; }
  OCTAVO_DEVICE static int first_column() { return lane_index() % 4 * 2; }
  OCTAVO_DEVICE static constexpr int row_step(int row) { return row * 8; }
  OCTAVO_DEVICE static constexpr int column_step(int column) {
    return (column / 2 * 8) + (column % 2);
  }

  float at[kRows / 16][kColumns / 8][4];
};

/// The first operand of a product. Two results, rounded and side by side, have its layout.
template <DType kType, int kRows, int kKeys>
struct Weights {
  OCTAVO_DEVICE void round(const Fragments<kRows, kKeys>& exact) {
    OCTAVO_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      OCTAVO_UNROLL
      for (int i = 0; i < kRows / 4; ++i) {
        const float* two = &exact.at[i / 4][(2 * step) + (i % 4 / 2)][i % 2 * 2];
        at[step][i / 4][i % 4] = ptx::pack<kType>(two[0], two[1]);
      }
    }
  }

  std::uint32_t at[kKeys / 16][kRows / 16][4];
};

}  // namespace octavo::cuda
