#include "cpu/pages.h"

#include <algorithm>

#include "core/access.h"

namespace octavo::cpu {

Strides::Strides(const View& cache)
    : token(stride_bytes(cache, 1)),
      head(stride_bytes(cache, 2)),
      row(cache.shape[3] * dtype_size(cache.dtype)) {}

Pages::Pages(const View& table, const Task& task, const View& k_cache, const View& v_cache)
    : k(k_cache),
      v(v_cache),
      heads_together(k.head == k.row && v.head == v.row),
      table_(table),
      k_cache_(k_cache),
      v_cache_(v_cache),
      table_row_(task.request->table_row),

      block_size_(static_cast<std::int32_t>(k_cache.shape[1])),

      span_bytes_(k.row * (heads_together ? task.heads : 1)) {}

void Pages::locate(KeyRange keys, Tile& tile) const {
  tile.keys = keys;
  tile.span_count = 0;
  if (keys.empty()) return;
  const int count = keys.size();
  const std::int64_t k_stride = k.token;
  const std::int64_t v_stride = v.token;
  std::int32_t column = keys.begin / block_size_;
  std::int32_t row = keys.begin % block_size_;
  for (int i = 0; i < count; row = 0, ++column) {
    const std::int64_t page = integer_at(table_, table_row_, column);
    const std::byte* key = address(k_cache_, page, row);
    const std::byte* value = address(v_cache_, page, row);
    const int run = std::min(block_size_ - row, count - i);
    for (int j = 0; j < run; ++j, ++i) {
      tile.k[i] = key + (j * k_stride);
      tile.v[i] = value + (j * v_stride);
    }
  }
  std::fill_n(tile.k.begin() + count, kSpareRows, tile.k[count - 1]);
  find_spans(tile);
}

// V is taken to be contiguous wherever K is. If it is not, only time is lost.
void Pages::find_spans(Tile& tile) const {
  const auto key = [&](int i) { return reinterpret_cast<std::uintptr_t>(tile.k[i]); };
  const auto value = [&](int i) { return reinterpret_cast<std::uintptr_t>(tile.v[i]); };
  const int twin = tile.keys.size() / 2;
  const int half = tile.keys.size() - twin;
  for (int i = 0; i < half;) {
    Span span{.key = key(i),
              .key_end = key(i) + span_bytes_,
              .value = value(i),
              .key_twin = key(i + twin) - key(i),
              .value_twin = value(i + twin) - value(i)};
    for (++i; i < half && key(i) == span.key_end && key(i + twin) == span.key_end + span.key_twin;
         ++i) {
      span.key_end += span_bytes_;
    }
    tile.spans[tile.span_count++] = span;
  }
}

}  // namespace octavo::cpu
