#pragma once

#include "octavo/kv_format.h"
#include "octavo/tensor.h"

namespace octavo {

/// New rows, [tokens, heads, channels], and the cache that they go to.
struct Store {
  View rows;
  MutableView cache;
  Scale scale = 1.0F;
};

}  // namespace octavo
