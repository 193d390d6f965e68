#include <algorithm>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

View slots_of(const Check& check, const HostStep& step) {
  step.check_slots(check);
  if (const Fault& fault = step.header->fault; fault.kind == Fault::kSharedSlot) {
    std::int64_t* const end = step.slots + step.tokens();
    std::int64_t* const first = std::find(step.slots, end, fault.value);
    check.fail("block_table sends tokens ", first - step.slots, " and ",
               std::find(first + 1, end, fault.value) - step.slots, " both to row ",
               fault.value % step.paging.block_size, " of page ",
               fault.value / step.paging.block_size, ", but each needs a slot of its own");
  }
  return {step.slots, DType::kInt64, {step.tokens()}};
}

void write_rows(const Workers& workers, const Append& append, const View& slots) {
  const AttentionLayer& layer = append.layer;
  const Kernels& kernels = kernels_for(layer.dtype, layer.kv_format);
  const std::int64_t tokens = slots.shape[0];
  const std::int64_t token_bytes =
      layer.kv_heads * (layer.k_size() + layer.v_size()) * dtype_size(layer.dtype);
  const std::int64_t shares =
      std::clamp<std::int64_t>(tokens * token_bytes / Workers::kGrainBytes, 1, workers.count);
  // Workers share out the slots, not the tokens, so that the last token of a slot always wins.
  constexpr std::int64_t kSlotsTogether = 16;
  workers.for_each(shares, [&](std::int64_t share, int) {
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t slot = integer_at(slots, token);
      if (slot < 0 || slot / kSlotsTogether % shares != share) continue;
      const std::int64_t page = slot / layer.block_size;
      const std::int64_t row = slot % layer.block_size;
      for (auto write = kernels.write_key; const auto& [rows, cache, scale] : append.parts) {
        for (std::int64_t head = 0; head < layer.kv_heads; ++head) {
          write(address(rows, token, head), scale_of(scale, head), address(cache, page, row, head),
                static_cast<int>(rows.shape[2]), static_cast<int>(layer.latent_dim()));
        }
        write = kernels.write_value;
      }
    }
  });
}

}  // namespace

void run(const Context& context, const Append& append) {
  require_format(context.check, append.layer.kv_format);
  if (append.step == nullptr) return write_rows(Workers(context), append, append.slots);
  const HostStep step(*append.step);
  write_rows(step.workers(context), append, slots_of(context.check, step));
}

void run(const Context& context, const CopySlots& copy) {
  const HostStep step(copy.step);
  step.check_slots(context.check);
  auto* const out = static_cast<std::int64_t*>(copy.out.data);
  std::fill(std::copy_n(step.slots, step.tokens(), out), out + copy.out.shape[0], kNoSlot);
}

}  // namespace octavo::cpu
