// The one place that starts threads.
#pragma once

#include <cstdint>

namespace octavo::cpu {

namespace detail {
void parallel_for(std::int64_t count, int threads, const void* body,
                  void (*call)(const void* body, std::int64_t index, int thread));
}

/// Calls `body(index, thread)` for each index below `count`, handing them out in ascending order as
/// threads come free. `thread` is below `threads`. The body must not throw.
template <class Body>
void parallel_for(std::int64_t count, int threads, const Body& body) {
  detail::parallel_for(count, threads, &body,
                       [](const void* erased, std::int64_t index, int thread) {
                         (*static_cast<const Body*>(erased))(index, thread);
                       });
}

}  // namespace octavo::cpu
