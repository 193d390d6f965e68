// A switch for Octavo's own tests. It is no part of the API.
#pragma once

#include "octavo/block_pool.h"

namespace octavo::detail {

struct PoolAccess {
  /// Gives all blocks one hash. The pool must be new.
  static void collide_hashes(BlockPool& pool);
};

}  // namespace octavo::detail
