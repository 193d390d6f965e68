// Prefetches what the next block needs, at an even pace: a burst of requests would stall the core.
#pragma once

#include "backends/cpu/recurrent/quarters.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// A head's inputs and outputs lie too far apart for the processor to prefetch them by itself. Call
/// this for each token of each strip; the strips share out the arrays.
inline void prefetch_rows(const ScanBlock& block, int token, int strip = 0, int strips = 1) {
  for (int array = strip; array < block.arrays_ahead; array += strips) {
    const RowsAhead& rows = block.rows_ahead[array];
    Prefetcher::prefetch_lines(rows.first + (token * rows.stride), rows.bytes);
  }
}

/// Walks the quarters of the next state, on the guess that its rows are contiguous.
class StateAhead {
 public:
  explicit StateAhead(const ScanBlock& block)
      : at_(block.state_ahead), apart_(sizeof(float) * block.rows / kQuarters * block.columns) {}

  /// Fetches a line of each quarter, and moves on.
  void step(int bytes) {
    unroll<kQuarters>([&](int i) { Prefetcher::prefetch(at_ + (i * apart_)); });
    at_ = opaque(at_ + bytes);
  }

 private:
  std::uintptr_t at_;
  std::uintptr_t apart_;
};

}  // namespace octavo::cpu::OCTAVO_TARGET
