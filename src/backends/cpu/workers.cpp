#include "backends/cpu/workers.h"

#include <omp.h>
#include <pthread.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdlib>

#include "base/cgroup.h"
#include "base/check.h"
#include "octavo/limits.h"
#include "octavo/runtime.h"

namespace octavo {
namespace {

std::atomic<int> chosen_threads{0};

// A forked child has none of the pool's threads, and GNU OpenMP would wait for them for ever. So
// the pool is released before each fork, and either process starts a new one when it needs it.
[[gnu::constructor]] void release_threads_before_fork() {
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
}

// Flushing subnormals is a per-thread setting (torch.set_flush_denormal), and bits must not depend
// on which thread takes a task.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#ifdef __x86_64__
  // fesetenv would also load the x87 unit's state, which is slow and which no kernel uses.
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace

void set_num_threads(std::int64_t n) {
  Check("set_num_threads").range("n", n, 1, kMaxThreads);
  chosen_threads = static_cast<int>(n);
}

int num_threads() {
  // OpenMP counts the host's processors, whatever share of their time a container gets.
  static const std::int64_t most =
      std::getenv("OMP_NUM_THREADS") != nullptr  // NOLINT(concurrency-mt-unsafe)
          ? kMaxThreads
          : std::min(cgroup_cores().value_or(kMaxThreads), kMaxThreads);
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : std::min(omp_get_max_threads(), static_cast<int>(most));
}

cpu::Workers::Workers(const Context& context)
    : Workers(context, context.executor != nullptr ? context.executor->threads() : num_threads()) {
  context.check.range("the executor's number of threads", count, 1, kMaxThreads);
}

void cpu::Workers::run(std::int64_t tasks,
                       const std::function<void(std::int64_t, int)>& body) const {
  if (tasks == 0) return;
  std::atomic<std::int64_t> next{0};
  const auto work = [&](int worker) {
    const DefaultFloatMode mode;
    for (std::int64_t task = next++; task < tasks; task = next++) body(task, worker);
  };
  if (tasks == 1 || count == 1) return work(0);
  if (executor != nullptr)
    return executor->run(static_cast<int>(std::min<std::int64_t>(count, tasks)), std::cref(work));
  // The whole team, even for few tasks: GNU OpenMP ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(count)
  work(omp_get_thread_num());
}

}  // namespace octavo
