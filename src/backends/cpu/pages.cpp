#include "backends/cpu/pages.h"

#include <algorithm>

#include "base/access.h"
#include "base/arithmetic.h"

namespace octavo::cpu {

namespace {

constexpr std::int32_t kTouchAhead = 64;

}  // namespace

Strides::Strides(const View& cache)
    : token(stride_bytes(cache, 1)),
      head(stride_bytes(cache, 2)),
      row(cache.shape[3] * dtype_size(cache.dtype)) {}

bool heads_lie_together(const View& k_cache, const View& v_cache) {
  return k_cache.strides[2] == k_cache.shape[3] && v_cache.strides[2] == v_cache.shape[3];
}

Pages::Pages(const View& table, std::int32_t table_row, const View& k_cache, const View& v_cache,
             bool latent, int heads, Walk task_walk)
    : k(k_cache),
      v(latent ? k_cache : v_cache),
      heads_together(heads_lie_together(k_cache, latent ? k_cache : v_cache)),
      walk(task_walk),
      parts(latent || walk != Walk::kBoth ? kStreams : kStreams / 2),
      table_(table),
      k_cache_(k_cache),
      v_cache_(v_cache),
      table_row_(table_row),
      block_size_(static_cast<std::int32_t>(k_cache.shape[1])),
      heads_in_span_(heads_together ? heads : 1) {}

void Pages::follow(const KeyList& list, const ListArrays& arrays, KeyRange keys, int first_head,
                   ListedRow* rows) {
  // The views are copies, which no store of an address can alias.
  const auto find = [&, table_row = table_row_, numbers = list.keys](
                        KeyRange part, const View table, const View k_cache, const View v_cache) {
    const auto block_size = static_cast<std::int32_t>(k_cache.shape[1]);
    const std::int64_t k_stride = stride_bytes(k_cache, 1);
    const std::int64_t v_stride = stride_bytes(v_cache, 1);
    for (std::int32_t i = part.begin; i < part.end;) {
      const std::int64_t page = integer_at(table, table_row, numbers[i] / block_size);
      std::int32_t row = numbers[i] % block_size;
      ListedRow at{.k = address(k_cache, page, row), .v = address(v_cache, page, row)};
      rows[i++] = at;
      // The keys of a block or a window follow each other in their page.
      for (; i < part.end && numbers[i] == numbers[i - 1] + 1 && ++row < block_size; ++i)
        rows[i] = at = {.k = at.k + k_stride, .v = at.v + v_stride};
    }
  };
  find(keys & KeyRange{0, list.first_extra}, table_, k_cache_, v_cache_);
  find(keys & KeyRange{list.first_extra, list.length}, arrays.extra_table, arrays.extra_cache,
       arrays.extra_scales);
  first_head_ = first_head;
  listed_ = {rows, rows + keys.end};
  touch({.begin = keys.begin, .end = keys.begin + kTouchAhead});
}

void Pages::locate(KeyRange keys, std::int32_t origin, KeyAddresses& tile) const {
  keys.end = std::min(keys.end, origin + round_up(keys.begin + 1 - origin, kTileKeys));
  tile.keys = keys;
  tile.spans.count = tile.value_spans.count = 0;
  if (keys.empty()) return;
  listed_.empty() ? read_table(tile) : read_list(tile);
  std::fill_n(tile.k.begin() + keys.size(), kSpareRows, tile.k[keys.size() - 1]);
  if (walk == Walk::kSlabs) return;
  find_spans(tile.k.data(), tile.v.data(), keys.size(), k.row * heads_in_span_, tile.spans);
  if (walk == Walk::kAlternate) find_spans(tile.v.data(), keys.size(), v, tile.value_spans);
}

void Pages::read_table(KeyAddresses& tile) const {
  const int count = tile.keys.size();
  const std::int64_t k_stride = k.token;
  const std::int64_t v_stride = stride_bytes(v_cache_, 1);
  std::int32_t column = tile.keys.begin / block_size_;
  std::int32_t row = tile.keys.begin % block_size_;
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
}

void Pages::read_list(KeyAddresses& tile) const {
  for (int i = 0; i < tile.keys.size(); ++i) {
    tile.k[i] = listed_[tile.keys.begin + i].k;
    tile.v[i] = listed_[tile.keys.begin + i].v;
  }
  touch({.begin = tile.keys.begin + kTouchAhead, .end = tile.keys.end + kTouchAhead});
}

// Each run of listed keys lies on another page of memory. Fetching its first line early, and many
// at once, lets the walks of the page tables overlap.
void Pages::touch(KeyRange keys) const {
  for (std::int32_t i = keys.begin; i < keys.end && i < std::ssize(listed_); ++i) {
    const auto [key, value] = listed_[i];
    if (i > keys.begin && key == listed_[i - 1].k + k.token) continue;
    Prefetcher::prefetch(reinterpret_cast<std::uintptr_t>(key) + (first_head_ * k.head));
    if (value != key)
      Prefetcher::prefetch(reinterpret_cast<std::uintptr_t>(value) + (first_head_ * v.head));
  }
}

// A cache of values is taken to be contiguous wherever K is. If it is not, only time is lost.
void Pages::find_spans(const std::byte* const* keys, const std::byte* const* values, int count,
                       std::int64_t bytes, KeyAddresses::Spans& spans) const {
  spans.count = 0;
  const int twin = count / parts;
  const int length = count - ((parts - 1) * twin);
  const bool alone = parts == kStreams;
  const std::byte* const* const second = alone ? &keys[2 * twin] : values;
  const auto key = [&](int i) { return reinterpret_cast<std::uintptr_t>(keys[i]); };
  const auto value = [&](int i) { return reinterpret_cast<std::uintptr_t>(second[i]); };
  const auto follows = [&](const auto& at, int i) {
    return at(i) == at(i - 1) + bytes && at(i + twin) == at(i + twin - 1) + bytes;
  };
  for (int i = 0; i < length;) {
    Span span{.key = key(i),
              .key_end = key(i) + bytes,
              .value = value(i),
              .key_twin = key(i + twin) - key(i),
              .value_twin = value(i + twin) - value(i)};
    for (++i; i < length && follows(key, i) && (!alone || follows(value, i)); ++i)
      span.key_end += bytes;
    spans.at[spans.count++] = span;
  }
}

}  // namespace octavo::cpu
