#include "octavo/device.h"

#include <utility>

#include "core/stream.h"

namespace octavo {
namespace {

thread_local const StreamScope* innermost = nullptr;

}  // namespace

StreamScope::StreamScope(void* stream, Allocator allocate)
    : stream_(stream), allocate_(std::move(allocate)), outer_(std::exchange(innermost, this)) {}

StreamScope::~StreamScope() { innermost = outer_; }

void* detail::StreamAccess::stream() { return innermost != nullptr ? innermost->stream_ : nullptr; }

const StreamScope::Allocator* detail::StreamAccess::allocator() {
  return innermost != nullptr && innermost->allocate_ ? &innermost->allocate_ : nullptr;
}

}  // namespace octavo
