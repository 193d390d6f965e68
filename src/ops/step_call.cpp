#include "ops/step_call.h"

#include <algorithm>

#include "schedule/batch_reader.h"
#include "schedule/team.h"

namespace octavo {
namespace {

// Checks a batch's values on the host, and returns `bounds` tightened to the batch. If an array
// that the checks need lies on a GPU, it returns `bounds` unchanged and leaves the checks to the
// device. A paged layer's checks depend on each other, and so need every array but the block table.
Limits check_batch(const Check& check, const StepPlan& plan, const BatchArrays& batch,
                   Limits bounds) {
  const Step step(plan, nullptr);
  if (!(step.paged() ? batch.on_host(&BatchArrays::block_table) : on_host(batch.query_lens)))
    return bounds;
  bounds.max_tokens = bounds.max_kv_len = 0;
  const BatchReader<Alone> reader{{check}, step, batch};
  reader.find_tokens([&](Sequence sequence) {
    reader.read(sequence);
    bounds.max_tokens += sequence.lengths.query_len;
    bounds.max_kv_len = std::max<std::int64_t>(bounds.max_kv_len, sequence.lengths.kv_len);
  });
  return bounds;
}

}  // namespace

StepPlan make_plan(const Check& check, const Layer& layer, const Limits& limits) {
  StepPlan plan{layer, limits};
  check.range(plan.paging().block_size > 0 ? "num_blocks" : "num_slots", limits.num_blocks, 0,
              kMaxBlocks);
  check.range("max_kv_len", limits.max_kv_len, 0, kMaxKvLen);
  check.range("max_tokens", limits.max_tokens, 0, kMaxTokens);
  check.range("max_seqs", limits.max_seqs, 0, kMaxSeqs);
  check.range("max_threads", limits.max_threads.value_or(1), 1, kMaxThreads);
  // prepare runs even if max_threads is given, since it also refuses what the device lacks.
  plan.limits.max_threads =
      limits.max_threads.value_or(backend_of(check).prepare(Context(check), plan));
  return plan;
}

BoundStep bind_step(const StepPlan& plan, std::span<std::byte> scratch, const Batch& batch) {
  const Check check("bind", plan.limits.device);
  const Backend& backend = backend_of(check);
  const std::size_t bytes = backend.scratch_bytes(plan);
  if (scratch.size() < bytes)
    check.fail("scratch has ", scratch.size(), " bytes, but the plan needs ", bytes);
  const BatchArrays arrays(check, plan, batch);
  check_batch(check, plan, arrays, {});
  const BoundStep step{plan, scratch.first(bytes),
                       arrays.block_table.rank > 0 ? batch.block_table : View()};
  for (const auto& [name, array] : BatchArrays::kFields)
    check.output("scratch", as_array(step.scratch), {{name, arrays.*array}});
  const ScratchLock lock(check, step.scratch);
  backend.bind(Context(check), step, arrays);
  return step;
}

void StepCall::check_overlaps(std::initializer_list<NamedView> outputs,
                              std::initializer_list<NamedView> inputs) const {
  check.output("scratch", as_array(step.scratch), inputs);
  for (const NamedView* output = outputs.begin(); output != outputs.end(); ++output) {
    const auto& [name, view] = *output;
    check.output(name, view, inputs);
    check.output(name, view, {{"scratch", as_array(step.scratch)}, {"block_table", step.table}});
    for (const NamedView* other = outputs.begin(); other != output; ++other)
      check.output(name, view, {*other});
  }
}

void call_once(const Check& check, const Layer& layer, const Batch& batch, const NamedView& tokens,
               std::int64_t num_blocks, const std::function<void(const StepCall&)>& body) {
  const std::int64_t rows = tokens.view.shape[0];
  StepPlan plan{layer, {num_blocks, kMaxTokens, kMaxSeqs, kMaxKvLen, std::nullopt, check.device()}};
  check.range(plan.paging().block_size > 0 ? "num_blocks" : "num_slots", num_blocks, 0, kMaxBlocks);
  const BatchArrays arrays(check, plan, batch);
  Limits limits = plan.limits;
  limits.max_seqs = arrays.sequences;
  limits.max_tokens = std::min(rows, kMaxTokens);
  // A table of compressed keys serves `world` positions with each, and an unfinished group.
  const Paging paging = plan.paging();
  const std::int64_t keys = std::min(arrays.block_table.shape[1], kMaxKvLen) * paging.block_size;
  limits.max_kv_len =
      std::min(((std::min(keys, kMaxKvLen) + 1) * paging.shard.world) - 1, kMaxKvLen);
  limits = check_batch(check, plan, arrays, limits);
  if (limits.max_tokens > rows)
    check.fail("sum(query_lens) is ", limits.max_tokens, ", but must be from 0 to ", rows,
               ", the number of rows of ", tokens.name);
  plan = make_plan(check, layer, limits);

  const Backend& backend = backend_of(check);
  const Context context(check);
  const std::size_t bytes = backend.scratch_bytes(plan);
  const auto use = [&](std::byte* scratch) {
    const BoundStep step{plan, {scratch, bytes}, arrays.block_table};
    backend.bind(context, step, arrays);
    body(StepCall(check, step));
  };
  backend.lend(context, bytes, std::cref(use));
}

}  // namespace octavo
