// How the tasks of any recurrent step are run.
#pragma once

#include <algorithm>
#include <cstring>

#ifdef __SSE__
#include <pmmintrin.h>
#endif

#include "core/access.h"
#include "core/arithmetic.h"
#include "cpu/parallel.h"
#include "cpu/prefetcher.h"
#include "recurrent/step.h"

namespace octavo::cpu {

/// A state that decays turns subnormal and can stay so, which makes x86 many times slower. Arm
/// takes no such penalty. parallel_for puts the thread's own mode back.
inline void flush_subnormals() {
#ifdef __SSE__
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  // Inputs too, or one would count within a step and not once it has been through a state.
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
}

/// The rows of tokens lie too far apart for the processor to prefetch them by itself.
inline constexpr int kTokensAhead = 4;

inline void prefetch_row(const std::byte* row, DType dtype, std::int64_t count) {
  const auto start = reinterpret_cast<std::uintptr_t>(row);
  const std::uintptr_t end = start + (count * dtype_size(dtype));
  for (std::uintptr_t at = start / kCacheLine * kCacheLine; at < end; at += kCacheLine) {
    Prefetcher::prefetch(at);
  }
}

inline void clear_padding(const recurrent::Step& step, const MutableView& out) {
  constexpr std::int64_t kTokensTogether = 16;
  if (step.live_tokens() == out.shape[0]) return;
  const std::int64_t heads = out.rank == 3 ? out.shape[1] : 1;
  const std::int64_t bytes = out.shape[out.rank - 1] * dtype_size(out.dtype);
  parallel_for(ceil_div(out.shape[0], kTokensTogether), step.threads(), [&](std::int64_t i, int) {
    const std::int64_t end = std::min((i + 1) * kTokensTogether, out.shape[0]);
    for (std::int64_t token = i * kTokensTogether; token < end; ++token) {
      if (step.is_live(token)) continue;
      for (std::int64_t h = 0; h < heads; ++h) std::memset(address(out, token, h), 0, bytes);
    }
  });
}

/// Calls `body(task, workspace)` for each task, and writes 0 to the rows of padding.
template <class Body>
void run_tasks(const recurrent::Step& step, const MutableView& out, const Body& body) {
  parallel_for(step.tasks(), step.threads(), [&](std::int64_t index, int thread) {
    flush_subnormals();
    body(step.task(index), reinterpret_cast<float*>(step.workspace(thread)));
  });
  clear_padding(step, out);
}

}  // namespace octavo::cpu
