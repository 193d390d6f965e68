// What this thread's innermost StreamScope says.
#pragma once

#include "octavo/device.h"

namespace octavo::detail {

/// Each is null if there is no scope, or if it leaves the choice to CUDA.
struct StreamAccess {
  static void* stream();
  static const StreamScope::Allocator* allocator();
};

}  // namespace octavo::detail
