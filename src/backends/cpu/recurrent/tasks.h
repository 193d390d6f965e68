// How a step of any recurrent layer is cut into tasks, and run.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/step.h"

namespace octavo::cpu {

/// How a layer cuts a state into parts that evolve apart: bundles of heads, or blocks of channels.
struct Parts {
  std::int64_t count;
  std::int64_t elements;  ///< In each.
};

/// One part of one sequence's state, through all of its tokens: the least that a worker takes.
struct Job {
  std::int64_t part;
  const Sequence& sequence;
};

/// One task's jobs. A step's are numbered part by part, and its tasks are runs of about equal cost.
class Jobs {
 public:
  Jobs(const HostStep& step, std::int64_t first, std::int64_t end)
      : live_(step.live()), first_(first), end_(end) {}

  /// Calls `body(job, next)` for each. `next` is for prefetching; the last job is its own.
  void for_each(const auto& body) const {
    for (std::int64_t job = first_; job < end_; ++job)
      body(at(job), at(std::min(job + 1, end_ - 1)));
  }

 private:
  [[nodiscard]] Job at(std::int64_t job) const {
    return {job / std::ssize(live_), live_[job % std::ssize(live_)]};
  }

  std::span<const Sequence> live_;
  std::int64_t first_;
  std::int64_t end_;
};

/// Calls `body(workspace, jobs)` for each task, and writes 0 to the rows of padding.
void run_tasks(const Context& context, const HostStep& step, Parts parts, const MutableView& out,
               const std::function<void(float* workspace, const Jobs& jobs)>& body);

}  // namespace octavo::cpu
