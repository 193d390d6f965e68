#include "octavo/device.h"

#include <utility>

namespace octavo {
namespace {

thread_local const StreamScope* innermost = nullptr;

}  // namespace

StreamScope::StreamScope(void* stream, Allocator allocate)
    : stream_(stream), allocate_(std::move(allocate)), outer_(std::exchange(innermost, this)) {}

StreamScope::~StreamScope() { innermost = outer_; }

const StreamScope* StreamScope::current() { return innermost; }

}  // namespace octavo
