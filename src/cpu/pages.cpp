#include "cpu/pages.h"

#include <algorithm>
#include <cstdlib>

#include "core/access.h"

namespace octavo::cpu {

void Tile::locate(KeyRange range, const View& table, std::int64_t table_row, const View& k_cache,
                  const View& v_cache) {
  keys = range;
  const auto block_size = static_cast<std::int32_t>(k_cache.shape[1]);
  const std::int64_t k_stride = stride_bytes(k_cache, 1);
  const std::int64_t v_stride = stride_bytes(v_cache, 1);
  const int count = range.size();
  std::int32_t column = range.begin / block_size;
  std::int32_t first = range.begin % block_size;
  for (int done = 0; done < count; first = 0, ++column) {
    const std::int64_t page = integer_at(table, table_row, column);
    const std::byte* key = address(k_cache, page, first);
    const std::byte* value = address(v_cache, page, first);
    const int run = std::min(block_size - first, count - done);
    for (int i = 0; i < run; ++i) {
      k[done + i] = key + (i * k_stride);
      v[done + i] = value + (i * v_stride);
    }
    done += run;
  }
  if (count > 0) std::fill_n(k.begin() + count, kSpareRows, k[count - 1]);
}

Lookahead::Lookahead(const View& cache)
    : token_stride_(stride_bytes(cache, 1)),
      head_stride_(stride_bytes(cache, 2)),
      row_bytes_(cache.shape[3] * dtype_size(cache.dtype)) {}

bool Lookahead::token_major() const {
  return head_stride_ >= row_bytes_ && head_stride_ <= 2 * row_bytes_ &&
         token_stride_ > head_stride_;
}

void Lookahead::cover(const RowList& rows, int count, int heads) {
  const std::uintptr_t bytes = ((heads - 1) * head_stride_) + row_bytes_;
  count_ = 0;
  for (int i = 0; i < count; ++i) {
    const auto begin = reinterpret_cast<std::uintptr_t>(rows[i]);
    if (count_ > 0 && extents_[count_ - 1].end == begin) {
      extents_[count_ - 1].end += bytes;
    } else {
      extents_[count_++] = {.begin = begin, .end = begin + bytes};
    }
  }
}

Stream Lookahead::stream(std::int64_t head, int steps_per_row) {
  if (count_ == 0) {
    const auto here = reinterpret_cast<std::uintptr_t>(this);
    return {.at = here, .end = here + 1, .stride = 0, .next = nullptr, .last = nullptr};
  }
  const std::uintptr_t offset = head * head_stride_;
  for (int i = 0; i < count_; ++i) {
    shifted_[i] = {.begin = (extents_[i].begin + offset) / kCacheLine * kCacheLine,
                   .end = extents_[i].end + offset};
  }
  const int stride = std::min(ceil_div(static_cast<int>(row_bytes_), steps_per_row), kCacheLine);
  return {.at = shifted_[0].begin,
          .end = shifted_[0].end,
          .stride = static_cast<std::uintptr_t>(stride),
          .next = shifted_.data() + 1,
          .last = shifted_.data() + count_};
}

}  // namespace octavo::cpu
