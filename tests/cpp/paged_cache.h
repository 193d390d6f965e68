// A cache and its table, in which all is junk but the slots that a test has claimed.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "arrays.h"
#include "reference.h"
#include "schedule/layer.h"

namespace octavo::test {

class PagedCache {
 public:
  /// The step's main cache, or with `Reference::kExtra` that of its extra keys.
  PagedCache(const Setting& setting, const AttentionLayer& layer, Reference::Part part);

  /// Makes a key's slot live, and gives it a page. Returns the slot, or -1 if it was live before.
  std::int64_t claim(std::int64_t seq, std::int32_t key);
  /// Writes rows of [tokens, kv_heads, dim].
  void store(const MutableView& keys, const MutableView& values, const Integers& slots) const;
  /// Decodes a row of "int8" or "k8v4", as docs/formats.md defines it.
  void read_integers(std::int64_t seq, Reference::Part part, std::int32_t key, std::int64_t kv_head,
                     std::vector<float>& to) const;

  [[nodiscard]] testing::AssertionResult has_junk_in_all_other_slots() const;

  [[nodiscard]] View table() const;
  [[nodiscard]] KvScales scales() const;
  [[nodiscard]] const MutableView& keys() const { return k_.view; }
  [[nodiscard]] const MutableView& values() const { return v_.view; }

 private:
  [[nodiscard]] std::int64_t columns_for(const Seq& seq) const;
  [[nodiscard]] std::int64_t shared_columns(const Seq& seq) const;
  [[nodiscard]] std::int64_t count_pages() const;
  std::int32_t page_at(std::int64_t seq, std::int64_t column);

  const Setting& setting_;
  const AttentionLayer& layer_;
  bool is_extra_;
  std::int64_t block_size_;
  std::int64_t pages_ = count_pages();
  std::int64_t columns_ = 0;
  std::vector<std::int32_t> table_, free_pages_;
  std::vector<bool> has_page_, is_live_;
  std::vector<float> key_scales_;
  Guarded k_, v_;
};

}  // namespace octavo::test
