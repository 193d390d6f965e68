#include "core/validate.h"

#include <cmath>

#include "core/access.h"
#include "core/rules.h"

namespace octavo {
namespace {

void validate_width(const Check& check, Name name, std::int64_t size, std::int64_t step,
                    std::int64_t most) {
  if (size < step || size > most || size % step != 0)
    check.fail(name, " is ", size, ", but must be a multiple of ", step, " from ", step, " to ",
               most);
}

// What every kind of spec has.
void validate_storage(const Check& check, const LayerSpec& spec) {
  check.range("block_size", spec.block_size, 1, kMaxKvLen);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
  const Shard& shard = spec.shard;
  check.range("the world of shard", shard.world, 1, kMaxWorld);
  check.range("the rank of shard", shard.rank, 0, shard.world - 1, "below its world");
  if (shard.interleave < 1 || spec.block_size % shard.interleave != 0) {
    check.fail("the interleave of shard is ", shard.interleave,
               ", but must be a positive divisor of block_size, ", spec.block_size);
  }
}

void validate_latent(const Check& check, const LayerSpec& spec) {
  check.range("heads", spec.q_heads, 1, kMaxHeads);
  // Some processors multiply two channels at a time.
  validate_width(check, "head_dim", spec.head_dim, 2, kMaxMlaDim);
  validate_storage(check, spec);
}

void validate_variant(const Check& check, const Variant& variant) {
  check.range("the left of window", variant.window.left.value_or(0), 0, kMaxKvLen);
  check.range("the right of window", variant.window.right.value_or(0), 0, kMaxKvLen);
  check.range("chunk", variant.chunk.value_or(1), 1, kMaxKvLen);
  check.range("chunk_lookback", variant.chunk_lookback, 0, variant.chunk ? kMaxKvLen : 0,
              variant.chunk ? "" : "as there is no chunk");
  if (variant.chunk && (variant.window.left || variant.window.right)) {
    check.fail("chunk is ", *variant.chunk,
               " and there is a window too, but a layer has one or the other");
  }
  if (variant.softcap && !(std::isnormal(*variant.softcap) && *variant.softcap > 0)) {
    check.fail("softcap is ", *variant.softcap,
               ", but must be finite and at least 1.2e-38, or left out");
  }
}

void validate_scale(const Check& check, const AttentionSpec& spec, const char* name,
                    const Scale& scale) {
  const auto* per_head = std::get_if<View>(&scale);
  if (per_head != nullptr) {
    // The host cannot turn a GPU's single scale into a number.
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
    if (spec.kv_format == KvFormat::kPlain && value != 1) {
      check.fail(item, " is ", value, ", but a ", spec.dtype, " cache is stored without a scale");
    }
  }
}

}  // namespace

Window Window::of(std::int64_t size) {
  Check("Window").range("window", size, 1, kMaxKvLen);
  return {.left = size - 1, .right = size - 1};
}

void validate_spec(const Check& check, const AttentionSpec& spec) {
  validate_heads(check, {"q_heads", spec.q_heads}, {"kv_heads", spec.kv_heads});
  if (spec.kv_format == KvFormat::kFp8DsMla)
    check.fail("kv_format is 'fp8_ds_mla', but that is for MLA; use 'fp8_e4m3' or 'nvfp4'");
  const std::int64_t step = spec.kv_format == KvFormat::kNvfp4 ? kNvfp4Group : kHeadDimStep;
  validate_width(check, "head_dim", spec.head_dim, step, kMaxHeadDim);
  validate_width(check, "v_head_dim", spec.v_dim(), step, kMaxHeadDim);
  validate_storage(check, spec);
  validate_variant(check, spec.variant);
}

void validate_spec(const Check& check, const MlaSpec& spec) {
  validate_latent(check, spec);
  check.range("v_dim", spec.v_dim, 1, spec.head_dim, "the head_dim");
  if (spec.kv_format != KvFormat::kPlain && spec.kv_format != KvFormat::kFp8DsMla) {
    check.fail("kv_format is '", spec.kv_format == KvFormat::kNvfp4 ? "nvfp4" : "fp8_e4m3",
               "', but MLA's only format is 'fp8_ds_mla'");
  }
  check.range("topk", spec.topk.value_or(1), 1, kMaxTopk);
}

void validate_spec(const Check& check, const IndexerSpec& spec) {
  validate_latent(check, spec);
  check.range("topk", spec.topk, 1, kMaxTopk);
}

void validate_limits(const Check& check, const Limits& limits) {
  check.range("num_blocks", limits.num_blocks, 0, kMaxBlocks);
  check.range("max_kv_len", limits.max_kv_len, 0, kMaxKvLen);
  validate_step_limits(check, limits);
}

void validate_slots(const Check& check, const View& slots, std::int64_t tokens,
                    std::initializer_list<NamedView> caches) {
  const std::int64_t num_blocks = caches.begin()->view.shape[0];
  const std::int64_t block_size = caches.begin()->view.shape[1];
  check.range("the number of blocks", num_blocks, 0, kMaxBlocks);
  check.range("the number of tokens", tokens, 0, kMaxTokens);
  check.integers("slots", slots, {{"tokens", tokens}});
  for (const NamedView& cache : caches) check.output(cache.name, cache.view, {{"slots", slots}});
  for (std::int64_t token = 0; on_host(slots) && token < slots.shape[0]; ++token) {
    const std::int64_t slot = integer_at(slots, token);
    if (slot >= num_blocks * block_size) {
      check.fail("slots[", token, "] is ", slot, ", but must be below ", num_blocks * block_size,
                 " (", num_blocks, " pages of ", block_size, "); use -1 for a padding token");
    }
  }
}

void validate_scales(const Check& check, const AttentionSpec& spec, const KvScales& scales) {
  validate_scale(check, spec, "k_scale", scales.k);
  validate_scale(check, spec, "v_scale", scales.v);
}

void validate_per_head(const Check& check, const AttentionSpec& spec, Name name, const View& values,
                       bool allows_minus_infinity) {
  check.metadata(name, values, {DType::kFloat32}, {{"q_heads", spec.q_heads}});
  for (std::int64_t head = 0; on_host(values) && head < spec.q_heads; ++head) {
    const float value = float_at(values, head);
    if (std::isfinite(value) || (allows_minus_infinity && value < 0)) continue;
    check.fail(Name(name.text, head), " is ", value, ", but must be finite",
               allows_minus_infinity ? " or -inf" : "");
  }
}

void validate_caches(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                     const View& k_cache, const View& v_cache) {
  const Dim blocks = at_least("blocks", num_blocks);
  const Dim tokens{"block_size", spec.block_size};
  const Dim heads{"kv_heads", spec.kv_heads};
  const bool packed = is_packed(spec.kv_format);
  check.rows("k_cache", k_cache, {spec.cache_dtype()},
             {blocks, tokens, heads, {packed ? "bytes" : "head_dim", spec.k_size()}});
  check.rows("v_cache", v_cache, {spec.cache_dtype()},
             {blocks, tokens, heads, {packed ? "bytes" : "v_head_dim", spec.v_size()}});
}

void validate_append(const Check& check, const LayerSpec& spec, std::int64_t num_blocks, Dim tokens,
                     const View& k, const View& v, const View& k_cache, const View& v_cache,
                     const KvScales& scales) {
  validate_caches(check, spec, num_blocks, k_cache, v_cache);
  validate_scales(check, spec, scales);
  const Dim heads{"kv_heads", spec.kv_heads};
  check.rows("k", k, {spec.dtype}, {tokens, heads, {"head_dim", spec.head_dim}});
  check.rows("v", v, {spec.dtype}, {{"tokens", k.shape[0]}, heads, {"v_head_dim", spec.v_dim()}});
  check.output(
      "k_cache", k_cache,
      {{"k", k}, {"v", v}, {"k_scale", scales.k}, {"v_scale", scales.v}, {"v_cache", v_cache}});
  check.output("v_cache", v_cache,
               {{"k", k}, {"v", v}, {"k_scale", scales.k}, {"v_scale", scales.v}});
}

void validate_latent_cache(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                           const NamedView& cache) {
  check.rows(cache.name, cache.view, {spec.cache_dtype()},
             {at_least("blocks", num_blocks),
              {"block_size", spec.block_size},
              {is_packed(spec.kv_format) ? "bytes" : "head_dim", spec.k_size()}});
}

void validate_latent_append(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                            Dim tokens, const NamedView& rows, const NamedView& cache) {
  validate_latent_cache(check, spec, num_blocks, cache);
  check.rows(rows.name, rows.view, {spec.dtype}, {tokens, {"head_dim", spec.head_dim}});
  check.output(cache.name, cache.view, {rows});
}

}  // namespace octavo
