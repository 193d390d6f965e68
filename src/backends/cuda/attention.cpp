#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/arguments.h"
#include "backends/cuda/operations.h"
#include "backends/cuda/support.h"
#include "backends/cuda/tiling.h"

namespace octavo::cuda {
namespace {

// Kernels whose blocks stride over their work get at most this many: a few for each multiprocessor.
constexpr std::int64_t kMaxBlocksInGrid = 2048;

PerHead per_head(const Scale& scale) {
  const auto* array = std::get_if<View>(&scale);
  return array != nullptr ? PerHead{0, *array} : PerHead{get<float>(scale)};
}

// Slots that come without a step may be bad, or repeated. Returns those that count.
const std::int64_t* keep_slots(Queue& queue, View slots, std::int64_t end) {
  queue.upload(std::array{&slots});
  const auto lay_out = [&](Carver& carver) {
    return SlotArguments{slots, end, Claims(carver, slots.shape[0]),
                         carver.take<std::int64_t>(slots.shape[0])};
  };
  Carver measure(nullptr);
  lay_out(measure);
  Carver memory(queue.allocate(measure.bytes()));
  const SlotArguments call = lay_out(memory);
  queue.launch(1, call);
  return call.kept;
}

template <int kKeyChannels>
Kernel kernel_of_size(const AttentionLayer& spec, const Tuning& tuning) {
  if constexpr (OCTAVO_HOPPER != 0 && compiled_size(kKeyChannels).has_hopper_kernel()) {
    if (tuning.hopper != 0) return hopper_kernel<kKeyChannels>(spec);
  }
  return attend_kernel<kKeyChannels>(spec);
}

// A warp for each piece of a row that may be split, or a block for each token to clear; but no more
// than the GPU holds at once.
std::int64_t finishing_blocks(const AttentionStep& step, const MutableView& out) {
  const std::int64_t pieces = ceil_div(out.shape[2], FinishArguments::kWarpChannels);
  const std::int64_t blocks =
      out.shape[0] * ceil_div(out.shape[1] * pieces, FinishArguments::kWarps);
  return std::clamp<std::int64_t>(blocks, 1, step.workers * (step.tuning.hopper != 0 ? 4 : 2));
}

// The kernels read every record's scales through a view of their own.
View values_or_scales(const AttentionLayer& spec, View cache) {
  if (spec.kv_format != KvFormat::kFp8DsMla || cache.shape[0] == 0) return cache;
  cache.data = address(cache, 0) + kLatent;
  cache.shape[3] = kRopeOffset - kLatent;
  return cache;
}

ListArguments list_arguments(const Check& check, const AttentionStep& step, const Attend& problem) {
  constexpr std::int64_t kMaxSlots = std::numeric_limits<std::int32_t>::max();
  const ListArrays& arrays = problem.lists;
  const std::int64_t own_slots = step.num_blocks * step.spec.block_size;
  if (const View& cache = arrays.extra_cache; cache.rank != 0) {
    validate_rows(check, {{"extra_kv_cache", cache}});
    if (const std::int64_t slots = own_slots + (cache.shape[0] * cache.shape[1]);
        slots > kMaxSlots) {
      check.fail("CUDA does not support ", slots,
                 " keys in kv_cache and extra_kv_cache together; the most is ", kMaxSlots);
    }
  }
  std::int64_t rows = problem.q.shape[0];
  for (const View& indices : {arrays.indices, arrays.extra_indices}) {
    if (indices.rank != 0) rows = std::min(rows, indices.shape[0]);
  }
  return {step, arrays, static_cast<std::int32_t>(own_slots), rows};
}

}  // namespace

Kernel attend_kernel(const AttentionLayer& spec, const Tuning& tuning) {
  switch (head_size(spec).key) {
    case 64:
      return kernel_of_size<64>(spec, tuning);
    case 128:
      return kernel_of_size<128>(spec, tuning);
    case 256:
      return kernel_of_size<256>(spec, tuning);
    case kLargestHead:
      return kernel_of_size<kLargestHead>(spec, tuning);
    default:
      return kernel_of_size<kLatent + kRope>(spec, tuning);
  }
}

void run(Queue& queue, const Attend& problem) {
  const AttentionStep step(problem.step);
  validate_rows(queue.check(), {{"q", problem.q}});
  validate_caches(queue.check(), step.spec, problem.k_cache, problem.v_cache);
  validate_rows(queue.check(), {{"out", problem.out}});
  const RunOptions& options = problem.options;
  ListArguments lists = list_arguments(queue.check(), step, problem);
  ListArrays& arrays = lists.arrays;
  AttendArguments call{
      .step = step,
      .q = problem.q,
      .k_cache = problem.k_cache,
      .v_cache = values_or_scales(step.spec, problem.v_cache),
      .group = Divisor(step.spec.group()),
      .block_size = Divisor(step.spec.block_size),
      .scale = problem.scale,
      .k_scale = per_head(options.kv_scales.k),
      .alibi_slopes = options.alibi_slopes.value_or(View()),
      .output = {.out = problem.out,
                 .lse = options.lse.value_or(MutableView()),
                 .sinks = {-std::numeric_limits<float>::infinity(), options.sinks.value_or(View())},
                 .v_scale = per_head(options.kv_scales.v),
                 .rows = lists.rows},
      .listed = {arrays.lists_per_token(), lists.first_extra_slot, arrays.extra_cache,
                 values_or_scales(step.spec, arrays.extra_scales),
                 Divisor(std::max<std::int64_t>(arrays.extra_cache.shape[1], 1))}};
  queue.upload(std::array{&arrays.indices, &arrays.extra_indices, &arrays.extra_table,
                          &call.k_scale.array, &call.alibi_slopes, &call.output.sinks.array,
                          &call.output.v_scale.array});
  const Start start = step.tuning.hopper != 0 ? Start::kEarly : Start::kInOrder;
  if (step.spec.sparse()) {
    const std::int64_t most_lists = std::int64_t{step.max_tokens} * arrays.lists_per_token();
    queue.launch(std::min<std::int64_t>(most_lists, step.workers), lists, start);
  }
  const bool rotated = step.spec.format().rotated;
  const std::int64_t tokens = std::clamp<std::int64_t>(lists.rows, 1, kMaxBlocksInGrid);
  if (rotated) {
    const MutableView queries(step.rotated_queries, DType::kBFloat16,
                              {step.max_tokens, step.spec.q_heads, step.spec.head_dim});
    queue.launch(tokens, RotateArguments{step, problem.q, queries, /*back=*/false, lists.rows});
    call.q = queries;
  }
  queue.launch(step.workers, call, start);
  queue.launch(finishing_blocks(step, problem.out), FinishArguments{step, call.output}, start);
  if (rotated)
    queue.launch(tokens,
                 RotateArguments{step, problem.out, problem.out, /*back=*/true, lists.rows});
}

void run(Queue& queue, const Append& append) {
  const AttentionLayer& layer = append.layer;
  const Append::Part& keys = *append.parts.begin();
  const Append::Part& values = *(append.parts.end() - 1);
  const std::int64_t num_blocks =
      append.step != nullptr ? append.step->plan.limits.num_blocks : keys.cache.shape[0];
  validate_storage(queue.check(), layer, num_blocks);
  validate_rows(queue.check(), {{layer.latent ? "kv" : "k", keys.rows}, {"v", values.rows}});
  validate_caches(queue.check(), layer, keys.cache, values.cache);
  AppendArguments call{
      .parts = {}, .format = layer.kv_format, .block_size = Divisor(layer.block_size)};
  std::ranges::transform(append.parts, call.parts, [](const Append::Part& part) {
    return AppendArguments::Part{part.rows, part.cache, per_head(part.scale)};
  });
  queue.upload(std::array{&call.parts[0].scale.array, &call.parts[1].scale.array});
  std::int64_t tokens = append.slots.shape[0];
  if (append.step != nullptr) {
    const DeviceStep step(*append.step);
    call.slots = step.slots;
    call.header = step.header;
    call.seal = step.seal;
    tokens = step.max_tokens;
  } else if (tokens > 0) {
    call.slots = keep_slots(queue, append.slots, num_blocks * layer.block_size);
  }
  queue.launch(std::min(tokens, kMaxBlocksInGrid), call);
}

void run(Queue& queue, const CopySlots& copy) {
  queue.launch(1, CopySlotsArguments{DeviceStep(copy.step), copy.out});
}

void run(Queue& queue, const Merge& merge) {
  const Check& check = queue.check();
  const auto& [outs, lses, out, lse] = merge;
  if (outs.size() > MergeArguments::kMaxParts) {
    check.fail("CUDA does not support ", outs.size(), " parts in outs; the most is ",
               MergeArguments::kMaxParts);
  }
  if (out.shape[2] % kHeadDimStep != 0) {
    check.fail("CUDA does not support a last size of ", out.shape[2],
               " in outs; it must be a multiple of ", kHeadDimStep);
  }
  validate_rows(check, {{"out", out}});
  MergeArguments call{.outs = {},
                      .lses = {},
                      .parts = static_cast<int>(outs.size()),
                      .dtype = outs[0].dtype,
                      .out = out,
                      .lse = lse};
  const auto rows_of = [](const View& view) {
    return MergeArguments::Rows{address(view, 0), {stride_bytes(view, 0), stride_bytes(view, 1)}};
  };
  for (int i = 0; i < call.parts; ++i) {
    validate_rows(check, {{{"outs", i}, outs[i]}});
    call.outs[i] = rows_of(outs[i]);
    call.lses[i] = rows_of(lses[i]);
  }
  const std::int64_t chunks = out.shape[0] * out.shape[1] * out.shape[2] / kHeadDimStep;
  queue.launch(std::min(ceil_div(chunks, kernel_for(call).threads), kMaxBlocksInGrid), call);
}

}  // namespace octavo::cuda
