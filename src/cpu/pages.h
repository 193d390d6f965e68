// Finds a tile's rows in a paged cache, and tells the prefetcher where the next ones lie.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/visibility.h"
#include "cpu/kernels.h"
#include "cpu/tiling.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

/// The address of each key of a tile, and after them the last one again as the spare rows.
using RowList = std::array<const std::byte*, kMaxTileKeys + kSpareRows>;

/// Where some keys of a sequence lie, for KV head 0.
struct Tile {
  KeyRange keys;
  RowList k;
  RowList v;

  /// Reads only the table entries that hold `range`.
  void locate(KeyRange range, const View& table, std::int64_t table_row, const View& k_cache,
              const View& v_cache);
};

/// The memory of some neighbouring heads of a tile of one cache, as few extents as will do.
class Lookahead {
 public:
  explicit Lookahead(const View& cache);

  /// Whether a token's heads lie together, so that one head alone is no stream of memory.
  [[nodiscard]] bool token_major() const;

  /// Sets the rows, and the number of heads, that stream() walks.
  void cover(const RowList& rows, int count, int heads);

  /// A stream that starts at `head`, and ends after about `steps_per_row` steps for each row.
  Stream stream(std::int64_t head, int steps_per_row);

 private:
  std::int64_t token_stride_;
  std::int64_t head_stride_;
  std::int64_t row_bytes_;
  int count_ = 0;
  std::array<Extent, kMaxTileKeys> extents_;
  std::array<Extent, kMaxTileKeys> shifted_;
};

}  // namespace octavo::cpu
