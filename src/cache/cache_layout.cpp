#include "octavo/cache_layout.h"

#include "core/check.h"
#include "octavo/limits.h"

namespace octavo {

CacheLayout::CacheLayout(std::int64_t kv_blocks, std::int64_t kv_block_size)
    : kv_blocks_(kv_blocks), kv_block_size_(kv_block_size) {
  const Check check("CacheLayout");
  check.range("kv_blocks", kv_blocks, 1, kMaxBlocks);
  check.range("kv_block_size", kv_block_size, 1, kMaxKvLen);
}

}  // namespace octavo
