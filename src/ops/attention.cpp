#include "octavo/attention.h"

#include <cmath>

#include "base/access.h"
#include "ops/lists.h"
#include "ops/private.h"
#include "ops/rules.h"

namespace octavo {
namespace {

void validate_variant(const Check& check, const Variant& variant) {
  check.range("the left of window", variant.window.left.value_or(0), 0, kMaxKvLen);
  check.range("the right of window", variant.window.right.value_or(0), 0, kMaxKvLen);
  check.range("chunk", variant.chunk.value_or(1), 1, kMaxKvLen);
  check.range("chunk_lookback", variant.chunk_lookback, 0, variant.chunk ? kMaxKvLen : 0,
              variant.chunk ? "" : "as there is no chunk");
  if (variant.chunk && (variant.window.left || variant.window.right))
    check.fail("chunk is ", *variant.chunk,
               " and there is a window too, but a layer has one or the other");
  if (variant.softcap && !(std::isnormal(*variant.softcap) && *variant.softcap > 0))
    check.fail("softcap is ", *variant.softcap,
               ", but must be finite and at least 1.2e-38, or left out");
}

void validate_scale(const Check& check, const AttentionSpec& spec, const char* name,
                    const Scale& scale) {
  const auto* per_head = std::get_if<View>(&scale);
  if (per_head != nullptr) {
    // On a GPU, one scale for all heads stays an array of one element: the host cannot read it.
    const bool is_single = !on_host(*per_head) && per_head->shape[0] == 1;
    check.metadata(name, *per_head, {DType::kFloat32},
                   {{"kv_heads", is_single ? 1 : spec.kv_heads}});
    if (!on_host(*per_head) && spec.kv_format == KvFormat::kPlain)
      check.fail(name, " is an array, but a ", spec.dtype, " cache is stored without a scale");
    if (!on_host(*per_head)) return;
  }
  for (std::int64_t head = 0; head < (per_head != nullptr ? spec.kv_heads : 1); ++head) {
    const Name item{name, per_head != nullptr ? head : -1};
    const float value = scale_of(scale, head);
    if (!(std::isnormal(value) && value > 0))
      check.fail(item, " is ", value, ", but must be finite and at least 1.2e-38");
    if (spec.kv_format == KvFormat::kPlain && value != 1)
      check.fail(item, " is ", value, ", but a ", spec.dtype, " cache is stored without a scale");
  }
}

void validate_sparsity(const Check& check, const AttentionSpec& spec) {
  check.range("topk", spec.topk.value_or(1), 1, kMaxTopk);
  check.range("index_block_size", spec.index_block_size.value_or(1), 1, kMaxKeyGroup);
  if (spec.index_block_size && !spec.topk)
    check.fail("index_block_size is ", *spec.index_block_size, ", but needs a topk and indices");
  const Variant& variant = spec.variant;
  if (spec.topk && (variant.chunk || variant.window.left || variant.window.right)) {
    check.fail("there is a ", variant.chunk ? "chunk" : "window",
               ", but with a topk and indices the lists say which keys a token sees");
  }
}

void validate_caches(const Check& check, const AttentionLayer& layer, std::int64_t num_blocks,
                     const View& k_cache, const View& v_cache, const KvScales& scales) {
  const Dim blocks = at_least("blocks", num_blocks);
  const Dim tokens{"block_size", layer.block_size};
  const Dim heads{"kv_heads", layer.kv_heads};
  const bool packed = layer.format().packed();
  check.rows("k_cache", k_cache, {layer.cache_dtype()},
             {blocks, tokens, heads, {packed ? "bytes" : "head_dim", layer.k_size()}});
  check.rows("v_cache", v_cache, {layer.cache_dtype()},
             {blocks, tokens, heads, {packed ? "bytes" : "v_head_dim", layer.v_size()}});
  validate_scale(check, layer, "k_scale", scales.k);
  validate_scale(check, layer, "v_scale", scales.v);
}

void validate_append(const Check& check, const AttentionLayer& layer, std::int64_t num_blocks,
                     Dim tokens, const View& k, const View& v, const View& k_cache,
                     const View& v_cache, const KvScales& scales) {
  validate_caches(check, layer, num_blocks, k_cache, v_cache, scales);
  const Dim heads{"kv_heads", layer.kv_heads};
  check.rows("k", k, {layer.dtype}, {tokens, heads, {"head_dim", layer.head_dim}});
  check.rows("v", v, {layer.dtype}, {{"tokens", k.shape[0]}, heads, {"v_head_dim", layer.v_dim()}});
  const std::initializer_list<NamedView> inputs = {
      {"k", k}, {"v", v}, {"k_scale", scales.k}, {"v_scale", scales.v}};
  check.output("k_cache", k_cache, inputs);
  check.output("k_cache", k_cache, {{"v_cache", v_cache}});
  check.output("v_cache", v_cache, inputs);
}

// Infers a one-call function's spec from its caches. `dtype` is that of its queries or new keys.
AttentionSpec spec_of(const Check& check, const View& k_cache, const View& v_cache,
                      std::optional<KvFormat> named, DType dtype) {
  const std::initializer_list<Dim> dims = {{"blocks"}, {"block_size"}, {"kv_heads"}, {"head_dim"}};
  const KvFormat format = format_of_cache(check, named, k_cache, /*latent=*/false);
  const auto stored = format_of(format).dtype;
  check.dtype("k_cache", k_cache.dtype,
              {stored.value_or(DType::kFloat32), stored.value_or(DType::kBFloat16),
               stored.value_or(DType::kFloat16)});
  check.array("k_cache", k_cache, {k_cache.dtype}, dims);
  check.array("v_cache", v_cache, {k_cache.dtype}, dims);
  return {.q_heads = k_cache.shape[2],
          .kv_heads = k_cache.shape[2],
          .head_dim = key_channels(check, format, k_cache),
          .v_head_dim = value_channels(check, format, v_cache),
          .block_size = k_cache.shape[1],
          .dtype = stored ? dtype : k_cache.dtype,
          .kv_format = format};
}

void run_step(const StepCall& call, const View& q, const View& k_cache, const View& v_cache,
              const MutableView& out, const RunOptions& options) {
  const Check& check = call.check;
  const auto& layer = call.step.layer<AttentionLayer>();
  check.rows("q", q, {layer.dtype},
             {call.tokens(), {"q_heads", layer.q_heads}, {"head_dim", layer.head_dim}});
  validate_caches(check, layer, call.num_blocks(), k_cache, v_cache, options.kv_scales);
  validate_per_head(check, layer, "sinks", options.sinks, /*allows_minus_infinity=*/true);
  validate_per_head(check, layer, "alibi_slopes", options.alibi_slopes,
                    /*allows_minus_infinity=*/false);
  if (options.alibi_slopes && layer.sparse())
    check.fail("alibi_slopes is given, but sparse attention, with indices, takes none");
  const ListArrays lists{.indices =
                             checked_indices(call, kOwnList, options.indices, layer.listing.topk)};
  const float scale = score_scale(check, options.scale, layer.head_dim);
  attend(call, {call.step, q, k_cache, v_cache, lists, scale, options, out},
         {{"q", q},
          {"k_cache", k_cache},
          {"v_cache", v_cache},
          {"indices", options.indices},
          {"sinks", options.sinks},
          {"alibi_slopes", options.alibi_slopes},
          {"k_scale", options.kv_scales.k},
          {"v_scale", options.kv_scales.v}});
}

}  // namespace

Window Window::of(std::int64_t size) {
  Check("Window").range("window", size, 1, kMaxKvLen);
  return {.left = size - 1, .right = size - 1};
}

AttentionLayer layer_of(const Check& check, const AttentionSpec& spec) {
  validate_heads(check, {"q_heads", spec.q_heads}, {"kv_heads", spec.kv_heads});
  validate_storage(check, spec);
  const std::int64_t step = format_of(spec.kv_format).channel_step;
  const std::string_view format = step > kHeadDimStep ? format_of(spec.kv_format).name : "";
  validate_width(check, "head_dim", spec.head_dim, step, kMaxHeadDim, format);
  validate_width(check, "v_head_dim", spec.v_dim(), step, kMaxHeadDim, format);
  validate_variant(check, spec.variant);
  validate_sparsity(check, spec);
  return spec;
}

void Binding::append(const View& k, const View& v, const MutableView& k_cache,
                     const MutableView& v_cache, const KvScales& scales) const {
  const StepCall call("append", bound_);
  const auto& layer = call.step.layer<AttentionLayer>();
  validate_append(call.check, layer, call.num_blocks(), call.tokens(), k, v, k_cache, v_cache,
                  scales);
  call.check_overlaps({{"k_cache", k_cache}, {"v_cache", v_cache}}, {});
  call.run(Append{layer, {{k, k_cache, scales.k}, {v, v_cache, scales.v}}, &call.step});
}

void Binding::run(const View& q, const View& k_cache, const View& v_cache, const MutableView& out,
                  const RunOptions& options) const {
  run_step(StepCall("run", bound_), q, k_cache, v_cache, out, options);
}

void Binding::check() const { StepCall("check", bound_).check_faults(); }

Description Binding::describe() const { return StepCall("describe", bound_).describe(); }

void attention(const View& q, const View& k_cache, const View& v_cache, const Batch& batch,
               const MutableView& out, const RunOptions& options, const Variant& variant,
               std::optional<KvFormat> format, std::optional<std::int64_t> index_block_size) {
  const Check check("attention", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"q_heads"}, {"head_dim"}});
  AttentionSpec spec = spec_of(check, k_cache, v_cache, format, q.dtype);
  spec.q_heads = q.shape[1];
  spec.variant = variant;
  spec.topk = topk_of(check, kOwnList, options.indices);
  spec.index_block_size = index_block_size;
  call_once(check, layer_of(check, spec), batch, {"q", q}, k_cache.shape[0],
            [&](const StepCall& call) { run_step(call, q, k_cache, v_cache, out, options); });
}

void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const KvScales& scales, std::optional<KvFormat> format) {
  const Check check("append_kv", k_cache.device);
  check.dtype("k", k.dtype, kFloatDTypes);
  const AttentionLayer layer = layer_of(check, spec_of(check, k_cache, v_cache, format, k.dtype));
  validate_append(check, layer, k_cache.shape[0], {"tokens"}, k, v, k_cache, v_cache, scales);
  append_to_slots(check, {layer, {{k, k_cache, scales.k}, {v, v_cache, scales.v}}, nullptr, slots});
}

void detail::batch_slots(const Batch& batch, std::int64_t block_size, const MutableView& out) {
  const Check check("batch_slots", out.device);
  check.range("block_size", block_size, 1, kMaxKvLen);
  check.rows("the result", out, {DType::kInt64}, {at_most("tokens", kMaxTokens)});
  call_once(check, Paging{.block_size = block_size, .listed = true}, batch, {"the result", out},
            kMaxBlocks, [&](const StepCall& call) { call.run(CopySlots{call.step, out}); });
}

void merge_states(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
                  const MutableView& lse) {
  const Check check("merge_states", out.device);
  if (outs.empty() || outs.size() != lses.size()) {
    check.fail("outs has ", outs.size(), " parts and lses ", lses.size(),
               ", but they must have the same number, and at least one");
  }
  const View& first = outs[0];
  check.array({"outs", 0}, first, kFloatDTypes, {{"tokens"}, {"heads"}, {"dim"}});
  const Dim tokens{"tokens", first.shape[0]};
  const Dim heads{"heads", first.shape[1]};
  const Dim dim{"dim", first.shape[2]};
  check.range("the number of heads of outs[0]", heads.size, 0, kMaxHeads);
  check.range("the last size of outs[0]", dim.size, 1, kMaxMlaDim);
  check.rows("out", out, {first.dtype, DType::kFloat32}, {tokens, heads, dim});
  check.array("lse", lse, {DType::kFloat32}, {tokens, heads});
  for (std::int64_t i = 0; i < std::ssize(outs); ++i) {
    check.rows({"outs", i}, outs[i], {first.dtype}, {tokens, heads, dim});
    check.array({"lses", i}, lses[i], {DType::kFloat32}, {tokens, heads});
    check.output("out", out, {{{"outs", i}, outs[i]}, {{"lses", i}, lses[i]}});
    check.output("lse", lse, {{{"outs", i}, outs[i]}, {{"lses", i}, lses[i]}, {"out", out}});
  }
  backend_of(check).run(Context(check), Merge{outs, lses, out, lse});
}

}  // namespace octavo
