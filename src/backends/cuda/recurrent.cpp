#include "backends/cuda/recurrent.h"

#include <algorithm>

#include "backends/cuda/operations.h"
#include "base/access.h"

namespace octavo::cuda {
namespace {

// The blocks stay resident and share out the jobs, so a small step of a large plan starts no more
// of them than a full one. Those without a job clear the rows of padding.
void launch_jobs(const Queue& queue, const auto& arguments) {
  const RecurrentJobs& jobs = arguments.jobs;
  const std::int64_t work = (std::int64_t{jobs.step.max_pieces} * jobs.parts) + jobs.out.shape[0];
  queue.launch(std::min<std::int64_t>(work, jobs.step.workers), arguments);
}

}  // namespace

void run(Queue& queue, const Scan& scan) {
  const auto& layer = scan.step.layer<ScanLayer>();
  const auto parts =
      static_cast<std::int32_t>(layer.heads * ceil_div(layer.value_dim, ScanArguments::kValues));
  const ScanRule rule = !layer.delta               ? ScanRule::kMamba2
                        : scan.log_decay.rank == 3 ? ScanRule::kChannelDelta
                                                   : ScanRule::kDelta;
  launch_jobs(queue, ScanArguments{{RecurrentStep(scan.step), parts, scan.state, scan.out},
                                   rule,
                                   scan.query,
                                   scan.key,
                                   scan.value,
                                   scan.rate,
                                   scan.log_decay,
                                   scan.skip,
                                   scan.scale,
                                   layer.normalize});
}

void run(Queue& queue, const Convolve& convolve) {
  const auto& [step, in, state, out] = convolve;
  const auto& spec = step.layer<Conv1dSpec>();
  const auto parts =
      static_cast<std::int32_t>(ceil_div(spec.channels, ConvolutionArguments::kChannels));
  launch_jobs(queue, ConvolutionArguments{{RecurrentStep(step), parts, state, with_head_axis(out)},
                                          in.x,
                                          in.weight,
                                          in.bias.value_or(View()),
                                          spec.activation == Activation::kSilu});
}

}  // namespace octavo::cuda
