#include "cuda/recurrent.h"

#include <algorithm>

#include "core/access.h"
#include "core/arithmetic.h"
#include "core/rules.h"
#include "cuda/support.h"

namespace octavo::cuda {
namespace {

Kernel kernel_of_layer(const GatedDeltaSpec& spec) {
  return scan_kernel(spec.k_dim, /*delta=*/true);
}
Kernel kernel_of_layer(const Mamba2Spec& spec) {
  return scan_kernel(spec.state_dim, /*delta=*/false);
}
Kernel kernel_of_layer(const Conv1dSpec& spec) { return convolution_kernel(spec.width); }

// The blocks stay resident and share out the jobs, so a small step of a large plan starts no more
// of them than a full one. Those without a job clear the rows of padding.
template <class Arguments>
void launch_jobs(const Queue& queue, const Arguments& arguments) {
  const RecurrentJobs& jobs = arguments.jobs;
  const std::int64_t work = (std::int64_t{jobs.step.max_pieces} * jobs.parts) + jobs.out.shape[0];
  queue.launch(std::min<std::int64_t>(work, jobs.step.workers), arguments);
}

RecurrentJobs scan_jobs(const RecurrentStep& step, const MutableView& state,
                        const MutableView& out) {
  const std::int64_t parts = out.shape[1] * ceil_div(out.shape[2], ScanArguments::kValues);
  return {.step = step, .parts = static_cast<std::int32_t>(parts), .state = state, .out = out};
}

}  // namespace

RecurrentStep::RecurrentStep(Carver carver, std::uint64_t plan_hash, const RecurrentLimits& limits,
                             std::int32_t most_in_piece)
    : plan(plan_hash),
      num_slots(static_cast<std::int32_t>(limits.num_slots)),
      max_tokens(static_cast<std::int32_t>(limits.max_tokens)),
      workers(static_cast<std::int32_t>(limits.max_threads.value_or(1))),
      piece_tokens(most_in_piece),
      max_pieces(static_cast<std::int32_t>(limits.max_seqs) + (max_tokens / piece_tokens)),
      header(carver.take<Header>(1)),
      pieces(carver.take<Piece>(max_pieces)),
      saves(carver.take<std::int32_t>(max_tokens)),
      sequences(carver.take<Sequence>(limits.max_seqs)),
      owners(carver.take<std::int32_t>(max_tokens)),
      claims(carver, std::min(max_tokens, num_slots)),
      bytes(carver.bytes()) {}

template <class Spec>
RecurrentLimits resolve(const Check& check, const Spec& spec, RecurrentLimits limits) {
  const Queue queue(check);
  validate_spec(check, spec);
  limits.max_threads = limits.max_threads.value_or(queue.resident_blocks(kernel_of_layer(spec)));
  return limits;
}

template RecurrentLimits resolve(const Check&, const GatedDeltaSpec&, RecurrentLimits);
template RecurrentLimits resolve(const Check&, const Mamba2Spec&, RecurrentLimits);
template RecurrentLimits resolve(const Check&, const Conv1dSpec&, RecurrentLimits);

void bind(Queue& queue, const RecurrentStep& step, const Batch& batch) {
  const auto* flags = std::get_if<View>(&batch.has_state);
  RecurrentBindArguments in{.step = step,
                            .num_seqs = static_cast<std::int32_t>(sequences_of(batch)),
                            .all_have_state = flags == nullptr && get<bool>(batch.has_state),
                            .query_lens = batch.query_lens,
                            .state_slots = batch.state_slots.value_or(View()),
                            .has_state = flags != nullptr ? *flags : View(),
                            .save_slots = batch.save_slots.value_or(View()),
                            .parents = batch.parents.value_or(View())};
  // Entries that no step of the plan could reach are not uploaded.
  for (View* view : {&in.query_lens, &in.state_slots, &in.has_state}) view->shape[0] = in.num_seqs;
  for (View* view : {&in.save_slots, &in.parents})
    view->shape[0] = std::min<std::int64_t>(view->shape[0], step.max_tokens);
  queue.upload({&in.query_lens, &in.state_slots, &in.has_state, &in.save_slots, &in.parents});
  queue.launch(1, in);
}

void run(const Queue& queue, const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step) {
  launch_jobs(queue, ScanArguments{.jobs = scan_jobs(step, state, out),
                                   .delta = true,
                                   .query = in.q,
                                   .key = in.k,
                                   .value = in.v,
                                   .rate = in.beta,
                                   .log_decay = in.g,
                                   .scale = score_scale(in.scale, spec.k_dim),
                                   .normalize = spec.normalize_qk});
}

void run(const Queue& queue, const Mamba2Spec& /*spec*/, const Mamba2Spec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step) {
  launch_jobs(queue, ScanArguments{.jobs = scan_jobs(step, state, out),
                                   .delta = false,
                                   .query = in.C,
                                   .key = in.B,
                                   .value = in.x,
                                   .rate = in.dt,
                                   .log_decay = View{in.A.data,
                                                     in.A.dtype,
                                                     {in.x.shape[0], in.A.shape[0]},
                                                     {0, in.A.strides[0]}},
                                   .skip = in.D.value_or(View())});
}

void run(const Queue& queue, const Conv1dSpec& spec, const Conv1dSpec::Inputs& in,
         const MutableView& state, const MutableView& out, const RecurrentStep& step) {
  const std::int64_t parts = ceil_div(spec.channels, ConvolutionArguments::kChannels);
  launch_jobs(queue, ConvolutionArguments{.jobs = {.step = step,
                                                   .parts = static_cast<std::int32_t>(parts),
                                                   .state = state,
                                                   .out = with_head_axis(out)},
                                          .x = in.x,
                                          .weight = in.weight,
                                          .bias = in.bias.value_or(View()),
                                          .silu = spec.activation == Activation::kSilu});
}

}  // namespace octavo::cuda
