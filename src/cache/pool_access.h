// What Octavo's own runner and tests may do to a pool. It is no part of the API.
#pragma once

#include <utility>

#include "octavo/block_pool.h"

namespace octavo::detail {

struct PoolAccess {
  /// Adds blocks and state slots. Ids keep their meaning, so all that is cached stays cached.
  static void grow(BlockPool& pool, std::int64_t kv_blocks, std::int64_t state_slots);

  /// How many of the first pages, and of the first state slots, have ever been handed out.
  static std::pair<std::int64_t, std::int64_t> touched(const BlockPool& pool);

  /// Gives every block of tokens the same hash. The pool must be empty.
  static void collide_hashes(BlockPool& pool);
};

}  // namespace octavo::detail
