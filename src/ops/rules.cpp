#include "ops/rules.h"

#include <cmath>

#include "base/access.h"

namespace octavo {

void validate_heads(const Check& check, Dim heads, Dim groups) {
  check.range(heads.name, heads.size, 1, kMaxHeads);
  check.range(groups.name, groups.size, 1, kMaxHeads);
  if (heads.size % groups.size != 0)
    check.fail(heads.name, " is ", heads.size, ", but must be a multiple of ", groups.name, ", ",
               groups.size);
}

void validate_width(const Check& check, Name name, std::int64_t size, std::int64_t step,
                    std::int64_t most, std::string_view format) {
  if (size < step || size > most || size % step != 0)
    check.fail(name, " is ", size, ", but must be a multiple of ", step, " from ", step, " to ",
               most, format.empty() ? "" : " in a cache of ", format);
}

void validate_storage(const Check& check, const AttentionLayer& layer) {
  check.range("block_size", layer.block_size, 1, kMaxKvLen);
  check.dtype("dtype", layer.dtype, kFloatDTypes);
  validate_format(check, layer.kv_format, layer.latent);
  const Shard& shard = layer.shard;
  check.range("the world of shard", shard.world, 1, kMaxWorld);
  check.range("the rank of shard", shard.rank, 0, shard.world - 1, "below its world");
  if (shard.interleave < 1 || layer.block_size % shard.interleave != 0) {
    check.fail("the interleave of shard is ", shard.interleave,
               ", but must be a positive divisor of block_size, ", layer.block_size);
  }
}

// For compatibility, a uint8 cache without a named format is NVFP4 to attention and FlashMLA's
// record to MLA. Do not add a format here: callers must name any new one.
KvFormat format_of_cache(const Check& check, std::optional<KvFormat> named, const View& cache,
                         bool latent) {
  if (named) {
    validate_format(check, *named, latent);
    return *named;
  }
  if (cache.dtype == DType::kUInt8) return latent ? KvFormat::kFp8DsMla : KvFormat::kNvfp4;
  return cache.dtype == DType::kFloat8E4M3 && !latent ? KvFormat::kFp8E4M3 : KvFormat::kPlain;
}

float score_scale(const Check& check, std::optional<float> scale, std::int64_t channels) {
  if (scale && !std::isfinite(*scale)) check.fail("scale is ", *scale, ", but must be finite");
  return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(channels))));
}

void validate_per_head(const Check& check, const AttentionLayer& layer, const char* name,
                       const std::optional<View>& values, bool allows_minus_infinity) {
  if (!values) return;
  check.metadata(name, *values, {DType::kFloat32},
                 {{layer.latent ? "heads" : "q_heads", layer.q_heads}});
  for (std::int64_t head = 0; on_host(*values) && head < layer.q_heads; ++head) {
    const float value = float_at(*values, head);
    if (std::isfinite(value) || (allows_minus_infinity && value < 0)) continue;
    check.fail(Name(name, head), " is ", value, ", but must be finite",
               allows_minus_infinity ? " or -inf" : "");
  }
}

void attend(const StepCall& call, const Attend& operation,
            std::initializer_list<NamedView> inputs) {
  const auto& layer = call.step.layer<AttentionLayer>();
  const Dim rows{"tokens", operation.q.shape[0]};
  const Dim heads{layer.latent ? "heads" : "q_heads", layer.q_heads};
  call.check.rows("out", operation.out, {layer.dtype, DType::kFloat32},
                  {rows, heads, {layer.latent ? "v_dim" : "v_head_dim", layer.v_dim()}});
  const auto& lse = operation.options.lse;
  if (lse) call.check.array("lse", *lse, {DType::kFloat32}, {rows, heads});
  call.check_overlaps({{"out", operation.out}, {"lse", lse}}, inputs);
  call.run(operation);
}

void append_to_slots(const Check& check, const Append& operation) {
  const View& slots = operation.slots;
  const Append::Part& first = *operation.parts.begin();
  const std::int64_t num_blocks = first.cache.shape[0];
  const std::int64_t block_size = operation.layer.block_size;
  check.range("the number of blocks", num_blocks, 0, kMaxBlocks);
  check.range("the number of tokens", first.rows.shape[0], 0, kMaxTokens);
  check.integers("slots", slots, {{"tokens", first.rows.shape[0]}});
  for (const Append::Part& part : operation.parts) {
    const char* const name = &part == &first ? "k_cache" : "v_cache";
    check.output(operation.layer.latent ? "kv_cache" : name, part.cache, {{"slots", slots}});
  }
  for (std::int64_t token = 0; on_host(slots) && token < slots.shape[0]; ++token) {
    if (const std::int64_t slot = integer_at(slots, token); slot >= num_blocks * block_size) {
      check.fail("slots[", token, "] is ", slot, ", but must be below ", num_blocks * block_size,
                 " (", num_blocks, " pages of ", block_size, "); use -1 for a padding token");
    }
  }
  backend_of(check).run(Context(check), operation);
}

void validate_whole_pages(const Check& check, const AttentionLayer& layer, const NamedView& cache) {
  const View& view = cache.view;
  if (layer.format().scale_bytes == 0 || view.shape[0] == 0 || view.shape[1] == 1 ||
      view.strides[1] == view.shape[2])
    return;
  check.fail(cache.name, " has rows ", view.strides[1], " bytes apart, but in '",
             layer.format().name, "' a page is one piece of memory, with rows ", view.shape[2],
             " bytes apart");
}

void validate_latent_cache(const Check& check, const AttentionLayer& layer, std::int64_t num_blocks,
                           const NamedView& cache) {
  check.rows(cache.name, cache.view, {layer.cache_dtype()},
             {at_least("blocks", num_blocks),
              {"block_size", layer.block_size},
              {layer.format().packed() ? "bytes" : "head_dim", layer.k_size()}});
  validate_whole_pages(check, layer, cache);
}

void append_latent(const StepCall& call, const AttentionLayer& layer, const NamedView& rows,
                   Name cache_name, const MutableView& cache) {
  validate_latent_cache(call.check, layer, call.num_blocks(), {cache_name, cache});
  call.check.rows(rows.name, rows.view, {layer.dtype},
                  {call.tokens(), {"head_dim", layer.head_dim}});
  call.check_overlaps({{cache_name, cache}}, {rows});
  with_latent_parts(layer, rows.view, cache,
                    [&](auto parts) { call.run(Append{layer, parts, &call.step}); });
}

}  // namespace octavo
