#include "octavo/mla.h"

#include "base/access.h"
#include "formats/fp8_ds_v4_mla.h"
#include "ops/lists.h"
#include "ops/rules.h"

namespace octavo {
namespace {

// Infers a one-call function's spec. `rows` is q or kv, whose dtype and shape have been checked.
MlaSpec spec_of(const Check& check, const View& rows, const View& kv_cache, std::int64_t v_dim,
                std::optional<KvFormat> named) {
  const KvFormat format = format_of_cache(check, named, kv_cache, /*latent=*/true);
  check.array("kv_cache", kv_cache, {format_of(format).dtype.value_or(rows.dtype)},
              {{"blocks"}, {"block_size"}, {"row_size"}});
  return {.heads = 1,
          .head_dim = rows.shape[rows.rank - 1],
          .v_dim = v_dim,
          .block_size = kv_cache.shape[1],
          .dtype = rows.dtype,
          .kv_format = format};
}

// Checks the options that say which keys a token sees.
void validate_keys(const Check& check, const MlaSpec& spec) {
  check.range("topk", spec.topk.value_or(1), 1, kMaxTopk);
  check.range("extra_topk", spec.extra_topk.value_or(1), 1, kMaxTopk);
  check.range("compress_ratio", spec.compress_ratio.value_or(2), 2, kMaxKeyGroup);
  const bool has_extra = spec.extra_topk || spec.compress_ratio;
  check.range("window", spec.window.value_or(1), 1, has_extra ? kMaxTopk : kMaxKvLen,
              has_extra ? "as there are extra keys" : "");
  if (spec.window && spec.topk) {
    check.fail("window is ", *spec.window,
               ", but with a topk and indices the lists say which keys a token sees");
  }
  if (has_extra && !spec.window && !spec.topk)
    check.fail("there are extra keys, but they need a window, or a topk and indices, beside them");
  if (has_extra && spec.shard.world > 1)
    check.fail("the world of shard is ", spec.shard.world, ", but must be 1 with extra keys");
}

ListArrays checked_extra_keys(const StepCall& call, const std::optional<ExtraKeys>& extra) {
  const Check& check = call.check;
  const auto& layer = call.step.layer<AttentionLayer>();
  if (extra && !layer.listing.has_extra()) {
    check.fail("extra_kv_cache is given, but needs a compress_ratio, or an extra_topk and ",
               "extra_indices");
  }
  if (!extra && layer.listing.has_extra())
    check.fail("extra_kv_cache is missing, but a compress_ratio or an extra_topk needs it");
  if (!extra) return {};
  const View& cache = extra->kv_cache;
  check.rows("extra_kv_cache", cache, {layer.cache_dtype()},
             {at_most("blocks", kMaxBlocks),
              {"block_size"},
              {layer.format().packed() ? "bytes" : "head_dim", layer.k_size()}});
  check.range("the block_size of extra_kv_cache", cache.shape[1], 1, kMaxKvLen);
  validate_whole_pages(check, layer, {"extra_kv_cache", cache});
  const LatentCache views(layer, cache);
  check.integers("extra_block_table", extra->block_table,
                 {at_least("seqs", call.step.table.shape[0]), {"max_blocks"}});
  return {
      .extra_indices = checked_indices(call, kExtraList, extra->indices, layer.listing.extra_topk),
      .extra_table = extra->block_table,
      .extra_cache = views.rows,
      .extra_scales = views.scales};
}

void run_step(const StepCall& call, const View& q, const View& kv_cache, const MutableView& out,
              const MlaOptions& options) {
  const Check& check = call.check;
  const auto& layer = call.step.layer<AttentionLayer>();
  check.rows("q", q, {layer.dtype},
             {call.tokens(), {"heads", layer.q_heads}, {"head_dim", layer.head_dim}});
  validate_latent_cache(check, layer, call.num_blocks(), {"kv_cache", kv_cache});
  validate_per_head(check, layer, "sinks", options.sinks, /*allows_minus_infinity=*/true);
  ListArrays lists = checked_extra_keys(call, options.extra);
  lists.indices = checked_indices(call, kOwnList, options.indices, layer.listing.topk);
  const LatentCache cache(layer, kv_cache);
  const float scale = score_scale(check, options.scale, layer.head_dim);
  attend(call,
         {call.step,
          q,
          cache.rows,
          cache.scales,
          lists,
          scale,
          {.lse = options.lse, .sinks = options.sinks},
          out},
         {{"q", q},
          {"kv_cache", kv_cache},
          {"indices", lists.indices},
          {"sinks", options.sinks},
          {"extra_kv_cache", options.extra ? options.extra->kv_cache : View()},
          {"extra_block_table", lists.extra_table},
          {"extra_indices", lists.extra_indices}});
}

}  // namespace

AttentionLayer layer_of(const Check& check, const MlaSpec& spec) {
  check.range("heads", spec.heads, 1, kMaxHeads);
  // head_dim is even because some instruction sets multiply channels in pairs.
  validate_width(check, "head_dim", spec.head_dim, 2, kMaxMlaDim);
  validate_storage(check, spec);
  check.range("v_dim", spec.v_dim, 1, spec.head_dim, "the head_dim");
  constexpr int kV4Channels = formats::V4Layout::kChannels;
  if (const Format& format = format_of(spec.kv_format);
      format.scale_bytes > 0 && (spec.head_dim != kV4Channels || spec.v_dim != kV4Channels)) {
    check.fail("head_dim is ", spec.head_dim, " and v_dim is ", spec.v_dim, ", but in '",
               format.name, "' both must be ", kV4Channels);
  }
  validate_keys(check, spec);
  return spec;
}

void MlaBinding::append(const View& kv, const MutableView& kv_cache) const {
  append_latent(StepCall("append", bound_), bound_.spec, {"kv", kv}, "kv_cache", kv_cache);
}

void MlaBinding::run(const View& q, const View& kv_cache, const MutableView& out,
                     const MlaOptions& options) const {
  run_step(StepCall("run", bound_), q, kv_cache, out, options);
}

void MlaBinding::check() const { StepCall("check", bound_).check_faults(); }

Description MlaBinding::describe() const { return StepCall("describe", bound_).describe(); }

void mla_attention(const View& q, const View& kv_cache, const Batch& batch, const MutableView& out,
                   const MlaOptions& options, std::optional<KvFormat> format,
                   std::optional<std::int64_t> window, std::optional<std::int64_t> compress_ratio) {
  const Check check("mla_attention", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"heads"}, {"head_dim"}});
  check.array("out", out, {q.dtype, DType::kFloat32}, {{"tokens"}, {"heads"}, {"v_dim"}});
  MlaSpec spec = spec_of(check, q, kv_cache, out.shape[2], format);
  spec.heads = q.shape[1];
  spec.topk = topk_of(check, kOwnList, options.indices);
  spec.window = window;
  spec.compress_ratio = compress_ratio;
  if (options.extra) spec.extra_topk = topk_of(check, kExtraList, options.extra->indices);
  call_once(check, layer_of(check, spec), batch, {"q", q}, kv_cache.shape[0],
            [&](const StepCall& call) { run_step(call, q, kv_cache, out, options); });
}

void append_mla(const View& kv, const MutableView& kv_cache, const View& slots, std::int64_t v_dim,
                std::optional<KvFormat> format) {
  const Check check("append_mla", kv_cache.device);
  check.array("kv", kv, kFloatDTypes, {{"tokens"}, {"head_dim"}});
  MlaSpec spec = spec_of(check, kv, kv_cache, v_dim, format);
  if (spec.kv_format == KvFormat::kPlain) spec.v_dim = spec.head_dim;
  const AttentionLayer layer = layer_of(check, spec);
  validate_latent_cache(check, layer, kv_cache.shape[0], {"kv_cache", kv_cache});
  check.rows("kv", kv, {layer.dtype}, {{"tokens"}, {"head_dim"}});
  check.output("kv_cache", kv_cache, {{"kv", kv}});
  with_latent_parts(layer, kv, kv_cache,
                    [&](auto parts) { append_to_slots(check, {layer, parts, nullptr, slots}); });
}

}  // namespace octavo
