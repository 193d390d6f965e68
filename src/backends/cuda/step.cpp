#include "backends/cuda/step.h"

#include <algorithm>

#include "backends/cuda/recurrent.h"
#include "backends/cuda/task.h"
#include "backends/cuda/tiling.h"

namespace octavo::cuda {

DeviceStep::DeviceStep(const BoundStep& step)
    : Step(step.plan, step.scratch.data()),
      tuning(tuning_of(step.plan)),
      seal(step.plan.hash() ^ hash(&tuning)),
      workers(static_cast<std::int32_t>(step.plan.limits.max_threads.value_or(1))),
      owners(carver.take<std::int32_t>(max_tokens)),
      columns(paged() && !holds_alternative<Paging>(step.plan.layer)
                  ? ceil_div(paging.shard.local(max_kv_len), paging.block_size)
                  : 0),
      pages(carver.take<std::int32_t>(step.plan.limits.max_seqs * columns)),
      claims(carver, max_tokens) {}

AttentionStep::AttentionStep(const BoundStep& step)
    : DeviceStep(step),
      spec(step.layer<AttentionLayer>()),
      policy(policy_of(spec, step.plan.limits, tuning)),
      schedule(carver, step.plan.limits.max_seqs, step.plan.limits.max_seqs),
      first_tasks(carver.take<Task>(workers)),
      list_room(spec.listing.most_keys(max_kv_len)),
      lists(carver.take<std::int32_t>(max_tokens * spec.kv_heads * list_room)),
      list_lengths(carver.take<std::int32_t>(spec.sparse() ? max_tokens * spec.kv_heads : 0)),
      rotated_queries(carver.take<std::uint16_t>(
          spec.format().rotated ? max_tokens * spec.q_heads * spec.head_dim : 0)),
      partial_normalizers(carver.take<Normalizer>(policy.max_partials)),
      partial_values(carver.take<float>(policy.max_partials * spec.v_dim())),
      depth(FoldTree::most_waiting(most_segments(spec, step.plan.limits, tuning))),
      state_floats(state_floats_of(spec, tuning, max_tokens)),
      workspaces(carver.take<float>(std::int64_t{summing_threads(tuning)} * workers * depth *
                                    state_floats)) {
  if (!step.plan.split) policy.max_partials = 0;
}

// A scan's tokens each need the one before, so its sequences stay whole.
RecurrentStep::RecurrentStep(const BoundStep& step)
    : DeviceStep(step),
      piece_tokens(holds_alternative<ScanLayer>(step.plan.layer) ? kMaxTokens
                                                                 : ConvolutionArguments::kTokens),
      max_pieces(static_cast<std::int32_t>(step.plan.limits.max_seqs) +
                 (max_tokens / piece_tokens)),
      pieces(carver.take<Piece>(max_pieces)),
      writers(carver.take<Writer>(step.plan.limits.max_seqs)) {}

}  // namespace octavo::cuda
