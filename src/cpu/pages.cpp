#include "cpu/pages.h"

#include <algorithm>

#include "core/access.h"

namespace octavo::cpu {
namespace {

// Loads at an even stride set the processor's own prefetcher running on past the end of the page,
// into memory that no one wants. No three steps of this order are even, nor those of every second
// or fourth key, which is what an unrolled load sees.
constexpr std::array<int, kScrambledKeys> kScramble = {5,  12, 0, 9, 3,  15, 6,  1,
                                                       10, 13, 2, 8, 14, 4,  11, 7};

}  // namespace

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

      span_bytes_(k.row * (heads_together ? task.heads : 1)),
      contiguous_(k.token == span_bytes_ && v.token == v.row * (heads_together ? task.heads : 1)) {}

void Pages::locate(KeyRange keys, bool scramble, Tile& tile) const {
  tile.keys = keys;
  Span* span = tile.spans.data();
  const auto add_span = [&](const std::byte* key, const std::byte* value, std::int64_t count) {
    const auto begin = reinterpret_cast<std::uintptr_t>(key);
    *span++ = {.key = begin,
               .key_end = begin + (count * span_bytes_),
               .value = reinterpret_cast<std::uintptr_t>(value)};
  };

  const unsigned count = keys.size();
  const std::int64_t k_stride = k.token;
  const std::int64_t v_stride = v.token;
  std::int32_t column = keys.begin / block_size_;
  std::int32_t row = keys.begin % block_size_;
  for (unsigned i = 0; i < count; row = 0, ++column) {
    const std::int64_t page = integer_at(table_, table_row_, column);
    const std::byte* key = address(k_cache_, page, row);
    const std::byte* value = address(v_cache_, page, row);
    const unsigned end = std::min(i + (block_size_ - row), count);
    if (contiguous_) add_span(key, value, end - i);
    for (; i < end; ++i, key += k_stride, value += v_stride) {
      const unsigned place =
          scramble ? i - (i % kScrambledKeys) + kScramble[i % kScrambledKeys] : i;
      tile.k[place] = key;
      tile.v[place] = value;
      if (!contiguous_) add_span(key, value, 1);
    }
  }
  tile.span_count = static_cast<int>(span - tile.spans.data());
  if (count > 0) std::fill_n(tile.k.begin() + count, kSpareRows, tile.k[count - 1]);
}

}  // namespace octavo::cpu
