// A causal step that is bound and never run, so that it needs no cache.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <queue>
#include <vector>

#include "backends/cpu/attention/tiling.h"
#include "backends/cpu/step.h"
#include "backends/cuda/tiling.h"
#include "base/access.h"
#include "octavo/octavo.h"
#include "ops/step_call.h"
#include "property.h"

namespace octavo::test {

struct Request {
  std::int32_t queries;
  std::int32_t keys;
  std::int32_t common = 0;  ///< Keys whose pages are those of an earlier request, `parent`.
  std::int32_t parent = 0;
};

class ScheduledStep {
 public:
  /// For a GPU, the host then cuts the step again, with the calls that the GPU's bind makes.
  ScheduledStep(const AttentionLayer& layer, const std::vector<Request>& requests, int workers,
                Device device)
      : spec(layer) {
    const auto count = std::ssize(requests);
    Limits limits{.num_blocks = kMaxBlocks,
                  .max_tokens = 0,
                  .max_seqs = count,
                  .max_kv_len = 0,
                  .max_threads = workers};
    std::vector<std::int32_t> query_lens, kv_lens;
    for (const Request& request : requests) {
      limits.max_tokens += query_lens.emplace_back(request.queries);
      limits.max_kv_len =
          std::max<std::int64_t>(limits.max_kv_len, kv_lens.emplace_back(request.keys));
    }
    const std::int64_t columns = ceil_div(limits.max_kv_len, spec.block_size);
    for (const Request& request : requests) {
      for (std::int64_t column = 0; column < columns; ++column) {
        const bool is_common = !device.is_cuda() && &request != requests.data() &&
                               (column + 1) * spec.block_size <= request.common;
        table_.push_back(is_common ? table_[(request.parent * columns) + column]
                                   : static_cast<std::int32_t>(table_.size()));
      }
    }
    const StepPlan plan{spec, limits};
    // One step at a time has it. Under ASan, so large an allocation for each would take minutes.
    constexpr std::size_t kMostBytes = 512 << 20;
    static const auto kScratch = std::make_unique_for_overwrite<std::byte[]>(kMostBytes);
    InTurn threads(workers);
    const ExecutorScope scope(threads);
    bound_ = std::make_unique<BoundStep>(
        bind_step(plan_ = plan, {kScratch.get(), kMostBytes},
                  {.query_lens = View(query_lens.data(), DType::kInt32, {count}),
                   .kv_lens = View(kv_lens.data(), DType::kInt32, {count}),
                   .block_table = View(table_.data(), DType::kInt32, {count, columns})}));
    host_ = std::make_unique<cpu::HostStep>(*bound_);
    policy = cpu::policy_of(spec, limits);
    if (device.is_cuda()) cut_for_gpu(limits);
  }

  [[nodiscard]] const Step& step() const { return *host_; }
  [[nodiscard]] const Schedule& schedule() const { return host_->schedule; }

  [[nodiscard]] std::int32_t page(std::int64_t request, std::int32_t key) const {
    return static_cast<std::int32_t>(integer_at(bound_->table, request, key / spec.block_size));
  }

  /// In the order in which workers take them.
  [[nodiscard]] std::vector<WorkItem> items() const {
    std::vector<WorkItem> items(step().header->totals.tasks);
    for (std::int64_t i = 0; WorkItem& item : items) item = item_at(spec, step(), schedule(), i++);
    return items;
  }

  /// In the policy's costs. Each task costs what its own rows see, and goes to the first worker
  /// that is free.
  [[nodiscard]] double finish_time() const {
    const int workers = step().header->workers;
    std::priority_queue<double, std::vector<double>, std::greater<>> free_at(
        {}, std::vector<double>(workers));
    double end = 0;
    double merge = 0;
    // The merge is a pass of its own, with half of a partial's cost.
    Policy costs = policy;
    costs.keys_per_partial /= 2;
    for (const WorkItem& item : items()) {
      const Cohort& cohort = *item.cohort;
      const Member& member = schedule().members[cohort.first_member];
      const Visibility visibility =
          step().visibility(step().sequences[member.sequence], spec.listing);
      const KeyRange run = cohort.grid.keys(cohort.runs[item.run]) & cohort.keys;
      const auto seen_by = [&](std::int64_t row) {
        return cohort.members > 1 ? run.size()
                                  : (sight_of_rows(spec, visibility, row, 1).any & run).size();
      };
      const auto keys =
          static_cast<float>(seen_by(item.first_row) + seen_by(item.first_row + item.rows - 1)) / 2;
      const auto cost = [&](bool split) {
        return costs.cost(spec, static_cast<float>(item.rows), static_cast<float>(item.heads), keys,
                          split);
      };
      const double done = free_at.top() + cost(member.split());
      merge += cost(member.split()) - cost(false);
      free_at.pop();
      free_at.push(done);
      end = std::max(end, done);
    }
    return end + (merge / workers);
  }

  const AttentionLayer spec;
  Policy policy;

 private:
  void cut_for_gpu(const Limits& limits) {
    const cuda::Tuning tuning = cuda::table_row(90);
    policy = cuda::policy_of(spec, limits, tuning);
    for (std::int32_t i = 0; i < step().header->sequences; ++i)
      cuda::start_cohort(spec, tuning, step(), schedule(), i);
    step().header->totals = cut_into_tasks(spec, step(), schedule(), policy);
  }

  StepPlan plan_{spec, {}};
  std::vector<std::int32_t> table_;
  std::unique_ptr<BoundStep> bound_;
  std::unique_ptr<cpu::HostStep> host_;
};

}  // namespace octavo::test
