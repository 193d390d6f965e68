#include "backends/cuda/backend.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "backends/cuda/arguments.h"
#include "backends/cuda/indexer.h"
#include "backends/cuda/operations.h"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/support.h"
#include "backends/cuda/tiling.h"
#include "schedule/state_writes.h"

namespace octavo::cuda {
namespace {

// Calls `body` with the step in the form that its layer has.
auto with_step(const BoundStep& step, const auto& body) {
  if (holds_alternative<AttentionLayer>(step.plan.layer)) return body(AttentionStep(step));
  if (holds_alternative<IndexerSpec>(step.plan.layer)) return body(IndexerStep(step));
  return holds_alternative<Paging>(step.plan.layer) ? body(DeviceStep(step))
                                                    : body(RecurrentStep(step));
}

// Waits for the stream.
Step::Header read_header(const Queue& queue, const DeviceStep& step) {
  Step::Header header;
  queue.download(&header, step.header, sizeof header);
  if (header.seal != step.seal) refuse_stale_scratch(queue.check());
  return header;
}

class Cuda final : public Backend {
 public:
  [[nodiscard]] std::int64_t prepare(const Context& context, const StepPlan& plan) const override {
    const Queue queue(context);
    validate_layer(context.check, plan);
    if (const auto* layer = std::get_if<AttentionLayer>(&plan.layer)) {
      const Tuning tuning = tuning_of(plan);
      const std::int64_t resident = queue.resident_blocks(attend_kernel(*layer, tuning));
      return std::min(ceil_div(resident * tuning.worker_percent, 100), kMaxThreads);
    }
    if (const auto* layer = std::get_if<IndexerSpec>(&plan.layer))
      return queue.resident_blocks(score_kernel(*layer));
    if (const auto* layer = std::get_if<ScanLayer>(&plan.layer))
      return queue.resident_blocks(
          scan_kernel(layer->key_dim, layer->delta ? ScanRule::kDelta : ScanRule::kMamba2));
    const auto* layer = std::get_if<Conv1dSpec>(&plan.layer);
    return layer != nullptr ? queue.resident_blocks(convolution_kernel(layer->width)) : 1;
  }

  [[nodiscard]] std::size_t scratch_bytes(const StepPlan& plan) const override {
    return with_step({plan, {}, {}}, [](const Step& step) { return step.bytes(); });
  }

  void lend(const Context& context, std::size_t bytes,
            const std::function<void(std::byte*)>& use) const override {
    Queue queue(context);
    use(queue.allocate(bytes));
  }

  void bind(const Context& context, const BoundStep& bound,
            const BatchArrays& batch) const override {
    Queue queue(context);
    const DeviceStep step(bound);
    if (!step.paged() && batch.on_host(&BatchArrays::parents))
      check_state_writes(context.check, bound.plan, batch,
                         std::vector<std::int64_t>(step.max_tokens).data());

    // Entries that no step of the plan could reach are not uploaded.
    ReadArguments read{step, batch};
    for (View* each_token : {&read.batch.parents, &read.batch.save_slots})
      each_token->shape[0] = std::min<std::int64_t>(each_token->shape[0], step.max_tokens);
    std::int64_t& columns = read.batch.block_table.shape[1];
    if (step.paged())
      columns = std::min(columns, ceil_div<std::int64_t>(step.max_kv_len, step.paging.block_size));
    std::array<View*, std::size(BatchArrays::kFields)> arrays{};
    std::ranges::transform(BatchArrays::kFields, arrays.begin(),
                           [&](const auto& field) { return &(read.batch.*field.array); });
    queue.upload(arrays);
    queue.launch(1, TallyArguments{read});
    queue.launch(batch.sequences, read);
    if (holds_alternative<AttentionLayer>(bound.plan.layer))
      queue.launch(1, ScheduleArguments{AttentionStep(bound)});
    if (holds_alternative<IndexerSpec>(bound.plan.layer))
      queue.launch(1, IndexerScheduleArguments{IndexerStep(bound)});
    if (!step.paged()) queue.launch(1, RecurrentScheduleArguments{RecurrentStep(bound)});
  }

  [[nodiscard]] std::int64_t verify(const Context& /*context*/,
                                    const BoundStep& /*step*/) const override {
    return 0;
  }

  void run(const Context& context, const Operation& operation) const override {
    Queue queue(context);
    std::visit(
        [&](const auto& own) {
          if constexpr (requires { cuda::run(queue, own); }) {
            cuda::run(queue, own);
          } else {
            context.check.fail("CUDA does not support this operation");
          }
        },
        operation);
  }

  void check(const Context& context, const BoundStep& step) const override {
    const Fault fault = read_header(Queue(context), DeviceStep(step)).fault;
    if (fault.kind != Fault::kNone) throw_fault(context.check, fault, /*was_skipped=*/true);
  }

  [[nodiscard]] Description describe(const Context& context,
                                     const BoundStep& bound) const override {
    const Queue queue(context);
    AttentionStep step(bound);
    Step::Header header = read_header(queue, step);
    const auto on_host = [&]<class T>(T*& items, std::int64_t count) {
      std::vector<T> copy(count);
      queue.download(copy.data(), items, std::span(copy).size_bytes());
      items = copy.data();
      return copy;
    };
    const auto copies =
        std::tuple(on_host(step.sequences, header.sequences), on_host(step.marks, header.tokens),
                   on_host(step.schedule.members, header.sequences),
                   on_host(step.schedule.cohorts, header.cohorts));
    step.header = &header;
    return octavo::describe(step.spec, step, step.schedule, tile_keys(step.spec, step.tuning));
  }
};

}  // namespace

const Backend& backend(const Check& /*check*/) {
  static constexpr Cuda kCuda;
  return kCuda;
}

}  // namespace octavo::cuda
