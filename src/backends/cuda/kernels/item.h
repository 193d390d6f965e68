// A task of the attention kernels, as all of a block's threads read it from shared memory. There it
// costs no registers, which the sums need.
#pragma once

#include <cstdint>

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/owner.h"
#include "backends/cuda/task.h"
#include "backends/cuda/tiling.h"

namespace octavo::cuda {

/// One of a task's rows.
struct Row {
  std::int32_t query;
  std::int32_t head;
};

/// One whole warp takes a task, and a barrier must follow.
struct CurrentItem : Task {
  /// bind has worked out each block's first task, so that a short step waits for memory only once.
  OCTAVO_DEVICE void take_first(const AttendArguments& call) {
    constexpr int kWords = sizeof(Task) / sizeof(Words);
    static_assert(kWords <= kLanes);
    const AttentionStep& step = call.step;
    const int own = std::min(lane_index(), kWords - 1);
    const auto words = ptx::load<Words>(
        reinterpret_cast<const Words*>(step.first_tasks + ptx::block_index()) + own);
    const bool usable = is_usable(step.header, step.seal, call.output.rows);
    if (lane_index() < kWords) ptx::store(reinterpret_cast<Words*>(this) + own, words);
    ptx::sync_warp();
    if (lane_index() != 0) return;
    if (!usable) rows = 0;
    if (rows != 0) add_call(call);
  }

  OCTAVO_DEVICE void take_next(const AttendArguments& call) {
    const AttentionStep& step = call.step;
    const int taken = lane_index() == 0 ? ptx::atomic_add(&step.header->tasks_taken, 1) : 0;
    const std::int32_t index = ptx::block_count() + ptx::shuffle(taken, 0);
    if (index >= step.header->totals.tasks) {
      if (lane_index() == 0) rows = 0;
      return;
    }
    const Turn& turn =
        find_owner<&Turn::first_task>(step.schedule.turns, step.header->sequences, index);
    if (lane_index() != 0) return;
    locate(step, turn, index);
    add_call(call);
  }

  [[nodiscard]] OCTAVO_DEVICE float unit() const { return scales_first ? 1 : scale; }

  /// Past the task's rows, its last.
  [[nodiscard]] OCTAVO_DEVICE Row row(const AttendArguments& call, int index) const {
    const std::int32_t in_group = first_in_group + std::min(index, rows - 1);
    const std::int32_t queries = in_group / call.group;
    return {.query = first_query + queries,
            .head = in_group + ((kv_head - queries) * call.group.value)};
  }

  [[nodiscard]] OCTAVO_DEVICE KeyRange reach(const AttendArguments& call, int index) const {
    return hides_keys() ? visibility(call.step).reach(row(call, index).query) : keys;
  }

  const std::int32_t* entries;  ///< The sequence's pages, or the token's slots.
  float scale;
  /// Otherwise the scale waits until the maximum is taken off, and a large logit is never rounded.
  bool scales_first;
  /// For each key of a tile, whether its value is not finite.
  std::uint8_t spoiled[kMostTileKeys];

 private:
  // What bind cannot know.
  OCTAVO_DEVICE void add_call(const AttendArguments& call) {
    const AttentionStep& step = call.step;
    scale = call.scale * call.k_scale[kv_head];
    scales_first = step.spec.variant.softcap || call.alibi_slopes.rank != 0 || !(scale > 0);
    entries = step.pages + (sequence.index * step.columns);
    if (!step.spec.sparse()) return;
    // The token's list becomes its sequence.
    const std::int32_t token = sequence.first_token + first_query;
    const std::int64_t lists = call.listed.lists_per_token;
    const std::int64_t list = (token * lists) + (lists > 1 ? kv_head : 0);
    entries = step.lists + (list * step.list_room);
    list_length = step.list_lengths[list];
    find_keys(step);
  }
};

/// The instance of an attention kernel's body for a layer's dtype and format.
template <template <DType, HeadSize, Storage> class Body, int kKeyChannels>
Kernel attention_kernel_of(const AttentionLayer& spec) {
  constexpr HeadSize kHead = compiled_size(kKeyChannels);
  const bool fp8 = spec.kv_format != KvFormat::kPlain;
  if (spec.dtype == DType::kBFloat16) {
    return fp8 ? kernel_of<Body<DType::kBFloat16, kHead, Storage::kFp8>>()
               : kernel_of<Body<DType::kBFloat16, kHead, Storage::kPlain>>();
  }
  return fp8 ? kernel_of<Body<DType::kFloat16, kHead, Storage::kFp8>>()
             : kernel_of<Body<DType::kFloat16, kHead, Storage::kPlain>>();
}

}  // namespace octavo::cuda
