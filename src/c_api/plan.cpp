// The C API: making a plan, and binding a step.

#include "c_api/plan.h"

#include <algorithm>
#include <limits>

using namespace octavo;
using namespace octavo::c;

namespace {

Shard to_shard(const octavo_shard& shard) {
  return {shard.rank, unless_zero(shard.world).value_or(1),
          unless_zero(shard.interleave).value_or(1)};
}

// C counts the query's own position, so that 0 can mean no bound.
std::optional<std::int64_t> window_side(const Call& call, Name name, std::int64_t positions) {
  call.range(name, positions, 0, kMaxKvLen);
  return positions > 0 ? std::optional(positions - 1) : std::nullopt;
}

Limits paged(const Call& call, const octavo_limits& limits) {
  return {limits.num_blocks,
          limits.max_tokens,
          limits.max_seqs,
          limits.max_kv_len,
          unless_zero(limits.max_threads),
          call.to_device("limits", limits.device)};
}

RecurrentLimits recurrent(const Call& call, const octavo_limits& limits) {
  return {limits.num_slots, limits.max_tokens, limits.max_seqs, unless_zero(limits.max_threads),
          call.to_device("limits", limits.device)};
}

Attention layer_for(const Call& call, const octavo_attention_spec& spec,
                    const octavo_limits& limits) {
  const Variant variant{.window = {window_side(call, "window", spec.window),
                                   window_side(call, "window_ahead", spec.window_ahead)},
                        .chunk = unless_zero(spec.chunk),
                        .chunk_lookback = spec.chunk_lookback,
                        .clamp_ranges = spec.clamp_ranges != 0,
                        .softcap = unless_zero(spec.softcap)};
  const AttentionSpec own{.q_heads = spec.q_heads,
                          .kv_heads = spec.kv_heads,
                          .head_dim = spec.head_dim,
                          .v_head_dim = unless_zero(spec.v_head_dim),
                          .block_size = spec.block_size,
                          .dtype = call.to_dtype("spec", spec.dtype),
                          .kv_format = call.to_format(spec.kv_format, /*latent=*/false),
                          .variant = variant,
                          .shard = to_shard(spec.shard),
                          .topk = unless_zero(spec.topk),
                          .index_block_size = unless_zero(spec.index_block_size)};
  return {{own, paged(call, limits)}};
}

Mla layer_for(const Call& call, const octavo_mla_spec& spec, const octavo_limits& limits) {
  const MlaSpec own{.heads = spec.heads,
                    .head_dim = spec.head_dim,
                    .v_dim = spec.v_dim,
                    .block_size = spec.block_size,
                    .dtype = call.to_dtype("spec", spec.dtype),
                    .kv_format = call.to_format(spec.kv_format, /*latent=*/true),
                    .topk = unless_zero(spec.topk),
                    .shard = to_shard(spec.shard),
                    .window = unless_zero(spec.window),
                    .compress_ratio = unless_zero(spec.compress_ratio),
                    .extra_topk = unless_zero(spec.extra_topk)};
  return {{own, paged(call, limits)}};
}

Indexer layer_for(const Call& call, const octavo_indexer_spec& spec, const octavo_limits& limits) {
  const IndexerSpec own{.heads = spec.heads,
                        .head_dim = spec.head_dim,
                        .block_size = spec.block_size,
                        .dtype = call.to_dtype("spec", spec.dtype),
                        .topk = spec.topk,
                        .variant = {.compress_ratio = unless_zero(spec.compress_ratio).value_or(1),
                                    .tail = spec.tail != 0,
                                    .index_block_size = unless_zero(spec.index_block_size),
                                    .local_blocks = spec.local_blocks}};
  return {{own, paged(call, limits)}};
}

GatedDelta layer_for(const Call& call, const octavo_gated_delta_spec& spec,
                     const octavo_limits& limits) {
  const GatedDeltaSpec own{.k_heads = spec.k_heads,
                           .v_heads = spec.v_heads,
                           .k_dim = spec.k_dim,
                           .v_dim = spec.v_dim,
                           .dtype = call.to_dtype("spec", spec.dtype),
                           .normalize_qk = spec.normalize_qk != 0};
  return {{own, recurrent(call, limits)}};
}

Mamba2 layer_for(const Call& call, const octavo_mamba2_spec& spec, const octavo_limits& limits) {
  const Mamba2Spec own{.heads = spec.heads,
                       .groups = spec.groups,
                       .head_dim = spec.head_dim,
                       .state_dim = spec.state_dim,
                       .dtype = call.to_dtype("spec", spec.dtype)};
  return {{own, recurrent(call, limits)}};
}

Conv1d layer_for(const Call& call, const octavo_conv1d_spec& spec, const octavo_limits& limits) {
  const bool activates = spec.activation != nullptr;
  if (activates && std::string_view(spec.activation) != "silu")
    call.fail("activation is '", spec.activation, "', but must be 'silu' or NULL");
  const Conv1dSpec own{.channels = spec.channels,
                       .width = spec.width,
                       .dtype = call.to_dtype("spec", spec.dtype),
                       .activation = activates ? Activation::kSilu : Activation::kNone};
  return {{own, recurrent(call, limits)}};
}

template <class Spec>
octavo_status make(const char* function, const Spec* spec, const octavo_limits* limits,
                   const octavo_context* context, octavo_plan** plan) {
  if (plan != nullptr) *plan = nullptr;
  return guarded(function, context, [&](const Call& call) {
    octavo_plan*& result = call.at("plan", plan);
    const Spec own = call.read("spec", spec);
    result = new octavo_plan{layer_for(call, own, call.read("limits", limits)), function};
  });
}

octavo_plan_info caches_of(const AttentionSpec& spec) {
  return {0, 0, from_dtype(spec.cache_dtype()), spec.row_size(), spec.v_row_size()};
}
octavo_plan_info caches_of(const MlaSpec& spec) {
  return {0, 0, from_dtype(spec.cache_dtype()), spec.row_size(), 0};
}
octavo_plan_info caches_of(const IndexerSpec& spec) {
  return {0, 0, from_dtype(spec.dtype), spec.head_dim, 0};
}
octavo_plan_info caches_of(const auto& /*recurrent*/) { return {}; }

Batch to_batch(const Call& call, const octavo_batch& batch) {
  return {.query_lens = call.required("query_lens", batch.query_lens),
          .kv_lens = call.optional("kv_lens", batch.kv_lens).value_or(MutableView()),
          .block_table = call.optional("block_table", batch.block_table).value_or(MutableView()),
          .causal = call.flags("causal", batch.causal),
          .ranges = call.optional("ranges", batch.ranges),
          .parents = call.optional("parents", batch.parents),
          .state_slots = call.optional("state_slots", batch.state_slots),
          .has_state = call.flags("has_state", batch.has_state),
          .save_slots = call.optional("save_slots", batch.save_slots),
          .q_starts = call.optional("q_starts", batch.q_starts),
          .kv_starts = call.optional("kv_starts", batch.kv_starts)};
}

}  // namespace

octavo_status octavo_plan_attention(const octavo_attention_spec* spec, const octavo_limits* limits,
                                    const octavo_context* context, octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

octavo_status octavo_plan_mla(const octavo_mla_spec* spec, const octavo_limits* limits,
                              const octavo_context* context, octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

octavo_status octavo_plan_indexer(const octavo_indexer_spec* spec, const octavo_limits* limits,
                                  const octavo_context* context, octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

octavo_status octavo_plan_gated_delta(const octavo_gated_delta_spec* spec,
                                      const octavo_limits* limits, const octavo_context* context,
                                      octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

octavo_status octavo_plan_mamba2(const octavo_mamba2_spec* spec, const octavo_limits* limits,
                                 const octavo_context* context, octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

octavo_status octavo_plan_conv1d(const octavo_conv1d_spec* spec, const octavo_limits* limits,
                                 const octavo_context* context, octavo_plan** plan) {
  return make(__func__, spec, limits, context, plan);
}

void octavo_plan_destroy(octavo_plan* plan) { delete plan; }

octavo_status octavo_plan_get_info(const octavo_plan* plan, octavo_plan_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const auto describe = [&](const auto& layer) {
      octavo_plan_info own = caches_of(layer.plan.spec());
      own.scratch_bytes = static_cast<std::int64_t>(layer.plan.scratch_bytes());
      write(call.result("info", info), own);
    };
    std::visit(describe, call.at("plan", plan).layer);
  });
}

octavo_status octavo_bind(octavo_plan* plan, void* scratch, int64_t scratch_bytes,
                          const octavo_batch* batch, const octavo_context* context) {
  return guarded(__func__, [&](const Call& call) {
    const auto bind = [&](auto& layer) {
      // Or a caller who overlooks a failure would run the last step on this step's arrays.
      layer.step.reset();
      const ContextScope scope(call, context);
      const auto bytes = call.items("scratch", static_cast<std::byte*>(scratch), "scratch_bytes",
                                    scratch_bytes, std::numeric_limits<std::int64_t>::max());
      layer.step = layer.plan.bind(bytes, to_batch(call, call.read("batch", batch)));
    };
    std::visit(bind, call.at("plan", plan).layer);
  });
}

octavo_status octavo_check(const octavo_plan* plan, const octavo_context* context) {
  return guarded(__func__, context, [&](const Call& call) {
    std::visit([&](const auto& layer) { layer.bound(call).check(); }, call.at("plan", plan).layer);
  });
}
