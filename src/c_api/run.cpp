// The C API: the calls of one layer.

#include <vector>

#include "c_api/plan.h"
#include "octavo/attention.h"
#include "octavo/linear.h"

using namespace octavo;
using namespace octavo::c;

namespace {

// Far more than any context is split into. The bound keeps a wild count from being followed.
constexpr std::int64_t kMaxParts = std::int64_t{1} << 20;

KvScales scales_of(const Call& call, const auto& args) {
  return {call.scale("k_scale", args.k_scale), call.scale("v_scale", args.v_scale)};
}

void append(const Call& call, const Attention& layer, const octavo_append_args& args) {
  const View k = call.required("k", args.k);
  const View v = call.required("v", args.v);
  const MutableView k_cache = call.required("k_cache", args.k_cache);
  const MutableView v_cache = call.required("v_cache", args.v_cache);
  const KvScales scales = scales_of(call, args);
  if (const auto slots = call.optional("slots", args.slots)) {
    append_kv(k, v, k_cache, v_cache, *slots, scales, layer.plan.spec().kv_format);
  } else {
    layer.bound(call).append(k, v, k_cache, v_cache, scales);
  }
}

// For the layers with one cache, MLA and the indexer.
void append(const Call& call, const auto& layer, const octavo_append_args& args, std::int64_t v_dim,
            KvFormat format) {
  const std::pair<const char*, const octavo_array&> unused[] = {{"v", args.v},
                                                                {"v_cache", args.v_cache},
                                                                {"k_scale", args.k_scale},
                                                                {"v_scale", args.v_scale}};
  for (const auto& [name, array] : unused) {
    if (call.optional(name, array))
      call.fail(name, " is given, but MLA and the indexer take only k, k_cache and slots");
  }
  const View k = call.required("k", args.k);
  const MutableView cache = call.required("k_cache", args.k_cache);
  if (const auto slots = call.optional("slots", args.slots)) {
    append_mla(k, cache, *slots, v_dim, format);
  } else {
    layer.bound(call).append(k, cache);
  }
}

void run(const Call& call, const Binding& step, const octavo_attention_args& args) {
  step.run(call.required("q", args.q), call.required("k_cache", args.k_cache),
           call.required("v_cache", args.v_cache), call.required("out", args.out),
           {.scale = unless_zero(args.scale),
            .lse = call.optional("lse", args.lse),
            .sinks = call.optional("sinks", args.sinks),
            .alibi_slopes = call.optional("alibi_slopes", args.alibi_slopes),
            .kv_scales = scales_of(call, args),
            .indices = call.optional("indices", args.indices)});
}

void run(const Call& call, const MlaBinding& step, const octavo_mla_args& args) {
  if (args.scale == 0)
    call.fail("scale is 0, but MLA has no default: it depends on the head size before absorption");
  MlaOptions options{.scale = static_cast<float>(args.scale),
                     .lse = call.optional("lse", args.lse),
                     .indices = call.optional("indices", args.indices),
                     .sinks = call.optional("sinks", args.sinks)};
  const auto extra_indices = call.optional("extra_indices", args.extra_indices);
  if (extra_indices || call.optional("extra_kv_cache", args.extra_kv_cache) ||
      call.optional("extra_block_table", args.extra_block_table)) {
    options.extra =
        ExtraKeys{call.required("extra_kv_cache", args.extra_kv_cache),
                  call.required("extra_block_table", args.extra_block_table), extra_indices};
  }
  step.run(call.required("q", args.q), call.required("kv_cache", args.kv_cache),
           call.required("out", args.out), options);
}

void run(const Call& call, const IndexerBinding& step, const octavo_indexer_args& args) {
  step.run(call.required("q", args.q),
           call.optional("weights", args.weights).value_or(MutableView()),
           call.required("k_cache", args.k_cache), call.required("out", args.out));
}

void run(const Call& call, const GatedDelta::Step& step, const octavo_gated_delta_args& args) {
  step.run({call.required("q", args.q), call.required("k", args.k), call.required("v", args.v),
            call.required("g", args.g), call.required("beta", args.beta), unless_zero(args.scale)},
           call.required("state", args.state), call.required("out", args.out));
}

void run(const Call& call, const Mamba2::Step& step, const octavo_mamba2_args& args) {
  step.run({call.required("x", args.x), call.required("dt", args.dt), call.required("A", args.A),
            call.required("B", args.B), call.required("C", args.C), call.optional("D", args.D)},
           call.required("state", args.state), call.required("out", args.out));
}

void run(const Call& call, const Conv1d::Step& step, const octavo_conv1d_args& args) {
  step.run({call.required("x", args.x), call.required("weight", args.weight),
            call.optional("bias", args.bias)},
           call.required("state", args.state), call.required("out", args.out));
}

template <class Kind, class Args>
octavo_status run_as(const char* function, const octavo_plan* plan, const Args* args,
                     const octavo_context* context) {
  return guarded(function, context, [&](const Call& call) {
    const Kind* layer = std::get_if<Kind>(&call.at("plan", plan).layer);
    if (layer == nullptr) call.fail("plan is from ", plan->maker, ", which is another operation");
    run(call, layer->bound(call), call.read("args", args));
  });
}

std::vector<View> parts_of(const Call& call, const char* name, const octavo_array* first,
                           std::int64_t parts) {
  std::vector<View> views;
  for (const octavo_array& array : call.items(name, first, "parts", parts, kMaxParts))
    views.emplace_back(call.required({name, std::ssize(views)}, array));
  return views;
}

}  // namespace

octavo_status octavo_append(const octavo_plan* plan, const octavo_append_args* args,
                            const octavo_context* context) {
  return guarded(__func__, context, [&](const Call& call) {
    const auto& layer = call.at("plan", plan).layer;
    const octavo_append_args own = call.read("args", args);
    if (const auto* attention = std::get_if<Attention>(&layer)) {
      append(call, *attention, own);
    } else if (const auto* mla = std::get_if<Mla>(&layer)) {
      append(call, *mla, own, mla->plan.spec().v_dim, mla->plan.spec().kv_format);
    } else if (const auto* indexer = std::get_if<Indexer>(&layer)) {
      append(call, *indexer, own, indexer->plan.spec().head_dim, KvFormat::kPlain);
    } else {
      call.fail("plan is from ", plan->maker, ", but a recurrent layer has no cache to append to");
    }
  });
}

octavo_status octavo_run_attention(const octavo_plan* plan, const octavo_attention_args* args,
                                   const octavo_context* context) {
  return run_as<Attention>(__func__, plan, args, context);
}

octavo_status octavo_run_mla(const octavo_plan* plan, const octavo_mla_args* args,
                             const octavo_context* context) {
  return run_as<Mla>(__func__, plan, args, context);
}

octavo_status octavo_run_indexer(const octavo_plan* plan, const octavo_indexer_args* args,
                                 const octavo_context* context) {
  return run_as<Indexer>(__func__, plan, args, context);
}

octavo_status octavo_run_gated_delta(const octavo_plan* plan, const octavo_gated_delta_args* args,
                                     const octavo_context* context) {
  return run_as<GatedDelta>(__func__, plan, args, context);
}

octavo_status octavo_run_mamba2(const octavo_plan* plan, const octavo_mamba2_args* args,
                                const octavo_context* context) {
  return run_as<Mamba2>(__func__, plan, args, context);
}

octavo_status octavo_run_conv1d(const octavo_plan* plan, const octavo_conv1d_args* args,
                                const octavo_context* context) {
  return run_as<Conv1d>(__func__, plan, args, context);
}

octavo_status octavo_linear(const octavo_linear_args* args, const octavo_context* context) {
  return guarded(__func__, context, [&](const Call& call) {
    const octavo_linear_args own = call.read("args", args);
    linear(call.required("x", own.x), call.required("weight", own.weight),
           call.optional("bias", own.bias), call.required("out", own.out));
  });
}

octavo_status octavo_merge_states(const octavo_merge_args* args, const octavo_context* context) {
  return guarded(__func__, context, [&](const Call& call) {
    const octavo_merge_args own = call.read("args", args);
    call.range("parts", own.parts, 1, kMaxParts);
    merge_states(parts_of(call, "outs", own.outs, own.parts),
                 parts_of(call, "lses", own.lses, own.parts), call.required("out", own.out),
                 call.required("lse", own.lse));
  });
}
