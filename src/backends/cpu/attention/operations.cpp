#include "backends/cpu/operations.h"

#include <array>

#include "backends/cpu/attention/driver.h"
#include "schedule/key_list.h"

namespace octavo::cpu {
namespace {

void merge_partials(const Problem& problem, const Workers& workers) {
  const HostStep& step = problem.host;
  const AttentionLayer& spec = problem.spec;
  const std::int64_t rows = step.header->totals.split_rows;
  if (rows == 0) return;
  const std::span members(step.schedule.members, step.header->sequences);
  const std::int64_t most_runs = std::ranges::max_element(members, {}, &Member::runs)->runs;
  const auto bytes = static_cast<std::int64_t>(Partial::bytes(spec));
  workers.for_each_row(rows, most_runs * bytes, [&](std::int64_t row) {
    const Member& member = owner_of(members, &Member::first_split_row, row);
    row -= member.first_split_row;
    const auto partial = [&](std::int32_t run) {
      return &Partial::at(spec, step.shared.data(), member, row, run);
    };
    std::array<Partial*, FoldTree::most_waiting(kMaxKvLen) + 1> stack{partial(0)};
    int top = 0;
    const auto fold_top = [&](int folds) {
      for (; folds > 0; --folds, --top) {
        fold(problem.kernels, stack[top - 1]->normalizer, stack[top - 1]->values(),
             stack[top]->normalizer, stack[top]->values(), static_cast<int>(spec.v_dim()));
      }
    };
    FoldTree tree(stack[0]->first_segment);
    for (std::int32_t run = 1; run < member.runs; ++run) {
      fold_top(tree.folds_before(partial(run)->first_segment));
      stack[++top] = partial(run);
    }
    fold_top(top);
    problem.finish(step.sequences[member.sequence].first_token + (row / spec.q_heads),
                   row % spec.q_heads, stack[0]->normalizer, stack[0]->values());
  });
}

void clear_padding(const Problem& problem, const Workers& workers) {
  const AttentionLayer& spec = problem.spec;
  const std::int64_t live = problem.host.tokens();
  workers.for_each_row(problem.out.shape[0] - live,
                       spec.q_heads * spec.v_dim() * dtype_size(spec.dtype), [&](std::int64_t row) {
                         for (std::int64_t head = 0; head < spec.q_heads; ++head)
                           problem.output.write(live + row, head, {}, nullptr);
                       });
}

}  // namespace

void run(const Context& context, const Attend& operation) {
  const Problem problem(operation);
  const HostStep& step = problem.host;
  if (problem.spec.sparse()) {
    check_lists(context.check, problem.spec.listing, problem.lists, step, step.bound.table);
  } else {
    step.check_read_pages(context);
  }
  const Workers workers = step.workers(context);
  workers.for_each(step.header->totals.tasks, [&](std::int64_t task, int worker) {
    WorkItem item = item_at(problem.spec, step, step.schedule, task);
    const std::int32_t end_head = item.first_head + item.heads;
    // KV heads with lists of their own share no key.
    if (problem.lists.lists_per_token() > 1) item.heads = 1;
    for (; item.first_head < end_head; item.first_head += item.heads)
      attend(problem, item, step.workspace(worker));
  });
  merge_partials(problem, workers);
  clear_padding(problem, workers);
}

void run(const Context& context, const Merge& merge) {
  const std::span<const View> outs = merge.outs;
  const MutableView& out = merge.out;
  const Kernels& kernels = kernels_for(outs[0].dtype);
  const Output output(out, merge.lse);
  const std::int64_t heads = out.shape[1];
  const std::int64_t dim = out.shape[2];
  const std::int64_t row_bytes = dim * dtype_size(out.dtype) * std::ssize(outs);
  Workers(context).for_each_row(out.shape[0] * heads, row_bytes, [&](std::int64_t row) {
    const std::int64_t token = row / heads;
    const std::int64_t head = row % heads;
    Normalizer total;
    std::array<float, kMaxMlaDim> values;
    std::array<float, kMaxMlaDim> part;
    for (std::size_t i = 0; i < outs.size(); ++i) {
      const float part_lse = float_at(merge.lses[i], token, head);
      if (part_lse == kMinusInfinity) continue;
      kernels.widen(address(outs[i], token, head), part.data(), static_cast<int>(dim));
      fold(kernels, total, values.data(), {.max = part_lse, .sum = 1}, part.data(),
           static_cast<int>(dim));
    }
    output.write(token, head, total, values.data());
  });
}

}  // namespace octavo::cpu
