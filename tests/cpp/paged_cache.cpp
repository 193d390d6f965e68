#include "paged_cache.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "base/access.h"
#include "base/arithmetic.h"

namespace octavo::test {

PagedCache::PagedCache(const Setting& setting, const AttentionLayer& layer, Reference::Part part)
    : setting_(setting),
      layer_(layer),
      is_extra_(part == Reference::kExtra),
      block_size_(layer.block_size + (is_extra_ ? 1 : 0)),
      free_pages_(pages_),
      is_live_(pages_ * block_size_),
      k_(layer.cache_dtype(), {pages_, block_size_, layer.kv_heads, layer.k_size()}, setting.junk),
      v_(layer.cache_dtype(), {pages_, block_size_, layer.kv_heads, layer.v_size()}, setting.junk) {
  for (const Seq& seq : setting.seqs) columns_ = std::max(columns_, columns_for(seq));
  columns_ += setting.padding;
  table_.assign(setting.seqs.size() * columns_, setting.wild_page);
  has_page_.resize(table_.size());
  Random random{setting.page_seed};
  for (std::int32_t page = 0; page < pages_; ++page) {
    free_pages_[page] = page;
    std::swap(free_pages_[page], free_pages_[random.number(0, page)]);
  }
  // Powers of two, which keep the stored numbers exact.
  for (std::int64_t head = 0; head < layer.kv_heads; ++head)
    key_scales_.push_back(head % 2 == 0 ? 0.5F : 0.125F);
  for (MutableView* cache : {&k_.view, &v_.view}) {
    if (!setting.head_major) continue;
    cache->strides[1] = cache->shape[3];
    cache->strides[2] = cache->shape[3] * block_size_;
  }
}

std::int64_t PagedCache::columns_for(const Seq& seq) const {
  if (seq.query_len == 0) return 0;
  return ceil_div(seq.end() / (is_extra_ ? setting_.extra_span() : 1), block_size_);
}

std::int64_t PagedCache::shared_columns(const Seq& seq) const {
  if (is_extra_ || seq.common == 0 || seq.left_padding != setting_.seqs[seq.parent].left_padding)
    return 0;
  return (seq.left_padding + seq.common) / block_size_;
}

std::int64_t PagedCache::count_pages() const {
  std::int64_t pages = setting_.padding;
  for (const Seq& seq : setting_.seqs) pages += columns_for(seq) - shared_columns(seq);
  return pages;
}

std::int32_t PagedCache::page_at(std::int64_t seq, std::int64_t column) {
  const std::int64_t entry = (seq * columns_) + column;
  if (has_page_[entry]) return table_[entry];
  has_page_[entry] = true;
  if (column < shared_columns(setting_.seqs[seq]))
    return table_[entry] = page_at(setting_.seqs[seq].parent, column);
  table_[entry] = free_pages_.back();
  free_pages_.pop_back();
  return table_[entry];
}

std::int64_t PagedCache::claim(std::int64_t seq, std::int32_t key) {
  const std::int64_t slot = (page_at(seq, key / block_size_) * block_size_) + (key % block_size_);
  if (is_live_[slot]) return -1;
  is_live_[slot] = true;
  return slot;
}

void PagedCache::store(const MutableView& keys, const MutableView& values,
                       const Integers& slots) const {
  if (slots.empty()) return;
  if (layer_.latent) {
    append_mla(only_head(keys), only_head(k_.view), view_of(slots), layer_.v_dim(),
               layer_.kv_format);
  } else {
    append_kv(keys, values, k_.view, v_.view, view_of(slots), scales(), layer_.kv_format);
  }
}

void PagedCache::read_integers(std::int64_t seq, Reference::Part part, std::int32_t key,
                               std::int64_t kv_head, std::vector<float>& to) const {
  const bool is_key = part == Reference::kKey;
  const std::byte* row =
      address(is_key ? k_.view : v_.view, table_[(seq * columns_) + (key / block_size_)],
              key % block_size_, kv_head);
  const std::size_t dim = is_key ? layer_.head_dim : layer_.v_dim();
  const std::size_t bits = !is_key && layer_.kv_format == KvFormat::kK8V4 ? 4 : 8;
  to.resize(dim);
  for (std::size_t j = 0; j < dim; ++j) {
    const int field = (static_cast<int>(row[j * bits / 8]) >> (j * bits % 8)) & ((1 << bits) - 1);
    to[j] = static_cast<float>(field - (field >> (bits - 1) << bits));
  }
  // Sylvester's matrix, level by level. The sums are small integers, and so exact.
  for (std::size_t half = 1; half < std::gcd(dim, 128); half *= 2) {
    for (std::size_t j = 0; j < dim; j = (j + 1 + half) & ~half)
      to[j + half] = std::exchange(to[j], to[j] + to[j + half]) - to[j + half];
  }
  float scale = 0;
  std::memcpy(&scale, row + (dim * bits / 8), sizeof scale);
  scale *= scale_of(is_key ? scales().k : scales().v, kv_head);
  for (std::size_t i = 0; i < dim; ++i) to[i] *= std::popcount(i & (i >> 1)) % 2 ? -scale : scale;
}

testing::AssertionResult PagedCache::has_junk_in_all_other_slots() const {
  for (const MutableView& cache : {k_.view, v_.view}) {
    const std::int64_t scale_bytes = layer_.format().scale_bytes;
    const std::int64_t bytes = (cache.shape[3] * dtype_size(cache.dtype)) - scale_bytes;
    if (bytes <= 0) continue;
    const std::vector<std::byte> junk(bytes, setting_.junk);
    for (std::int64_t slot = 0; slot < std::ssize(is_live_); ++slot) {
      for (std::int64_t head = 0; !is_live_[slot] && head < layer_.kv_heads; ++head) {
        const std::int64_t row = slot % block_size_;
        // Scales that lie apart follow the other bytes of all rows of the page.
        const std::byte* data = address(cache, slot / block_size_, row, head) - (row * scale_bytes);
        const std::byte* scales = data + ((block_size_ - row) * bytes) + (row * scale_bytes);
        if (std::memcmp(data, junk.data(), bytes) != 0 ||
            (scale_bytes > 0 && std::memcmp(scales, junk.data(), scale_bytes) != 0)) {
          return testing::AssertionFailure() << "slot " << slot << " is padding, but was written";
        }
      }
    }
  }
  return testing::AssertionSuccess();
}

View PagedCache::table() const {
  return {table_.data(), DType::kInt32, {std::ssize(setting_.seqs), columns_}};
}

KvScales PagedCache::scales() const {
  if (!setting_.kv_scales) return {};
  return {.k = View(key_scales_.data(), DType::kFloat32, {layer_.kv_heads}), .v = 0.25F};
}

}  // namespace octavo::test
