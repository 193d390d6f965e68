// How many pages a KV cache has, and which of them may hold live data.
#pragma once

#include <cstdint>

namespace octavo {

class CacheLayout {
 public:
  CacheLayout(std::int64_t kv_blocks, std::int64_t kv_block_size);

  [[nodiscard]] std::int64_t kv_blocks() const { return kv_blocks_; }
  [[nodiscard]] std::int64_t kv_block_size() const { return kv_block_size_; }

  /// Pages that requests may own. As a plan's num_blocks, it makes the pad block an invalid page.
  [[nodiscard]] std::int64_t live_blocks() const { return kv_blocks_; }
  /// Pages to allocate, the spare included.
  [[nodiscard]] std::int64_t kernel_blocks() const { return live_blocks() + 1; }
  /// The spare page, which no request owns. It fills the unused entries of a table.
  [[nodiscard]] std::int64_t pad_block() const { return kernel_blocks() - 1; }

 private:
  std::int64_t kv_blocks_;
  std::int64_t kv_block_size_;
};

}  // namespace octavo
