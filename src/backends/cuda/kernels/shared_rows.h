// Rows of 16-bit channels in shared memory, laid out for ldmatrix and for wgmma.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/chunk.h"

namespace octavo::cuda {

inline constexpr int kChunkBytes = 16;

/// A line is 64 channels of one row: a line of the cache, and all banks of shared memory.
inline constexpr int kLineChunks = 8;
inline constexpr int kLineBytes = kLineChunks * kChunkBytes;

/// A strip holds the same line of all `kRows` rows, and a tile's strips follow each other.
///
/// A chunk's place in its line is XORed with the row's low bits. So the same chunk of 8 rows, which
/// is what tensor cores read, lies in 8 different groups of banks.
template <int kRows>
class SharedRows {
 public:
  static constexpr int kStripBytes = kRows * kLineBytes;

  /// A thread's place in the tile that starts `start` bytes into shared memory.
  OCTAVO_DEVICE SharedRows(int start, int row, int chunk)
      : offset_(start + ((chunk >> 3) * kStripBytes) + (row * kLineBytes) +
                (((chunk ^ row) & 7) * kChunkBytes)) {}

  /// Further on by constants, which then cost one XOR at most. The low three bits of `chunks` are
  /// XORed with the thread's own chunk, and those of `rows` must share no bit with its row.
  [[nodiscard]] OCTAVO_DEVICE std::byte* at(int rows, int chunks) const {
    return ptx::shared_memory() + (offset_ ^ (((chunks ^ rows) & 7) * kChunkBytes)) +
           ((rows * kLineBytes) + ((chunks >> 3) * kStripBytes));
  }

 private:
  int offset_;
};

}  // namespace octavo::cuda
