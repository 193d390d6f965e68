#include "schedule/layer.h"

#include "base/scratch.h"

namespace octavo {
namespace {

std::uint64_t hash_fields(auto... fields) {
  const std::int64_t numbers[] = {static_cast<std::int64_t>(fields)...};
  return hash(&numbers);
}

// Without the paging, which the plan hashes.
std::uint64_t hash_of(const AttentionLayer& s) {
  return hash_fields(s.q_heads, s.kv_heads, s.head_dim, s.v_dim(), s.dtype, s.kv_format, s.latent,
                     s.listing.topk, s.listing.block, s.listing.window, s.listing.extra_topk,
                     s.listing.compress_ratio);
}
std::uint64_t hash_of(const IndexerSpec& s) {
  return hash_fields(s.heads, s.head_dim, s.dtype, s.topk, s.variant.tail,
                     s.variant.index_block_size.value_or(0), s.variant.local_blocks);
}
std::uint64_t hash_of(const ScanLayer& s) {
  return hash_fields(s.delta, s.heads, s.key_heads, s.key_dim, s.value_dim, s.dtype, s.normalize);
}
std::uint64_t hash_of(const Conv1dSpec& s) {
  return hash_fields(s.channels, s.width, s.dtype, s.activation);
}
std::uint64_t hash_of(const Paging& s) {
  const Variant& rules = s.variant;
  return hash_fields(s.block_size, rules.window.left.value_or(-1), rules.window.right.value_or(-1),
                     rules.chunk.value_or(-1), rules.chunk_lookback, rules.clamp_ranges,
                     s.shard.rank, s.shard.world, s.shard.interleave);
}

}  // namespace

Paging StepPlan::paging() const {
  if (const auto* own = std::get_if<AttentionLayer>(&layer))
    return {own->block_size, own->variant, own->shard, own->sparse()};
  if (const auto* own = std::get_if<IndexerSpec>(&layer))
    return {own->block_size, {}, last_of_each(own->variant.compress_ratio)};
  return holds_alternative<Paging>(layer) ? get<Paging>(layer) : Paging();
}

std::uint64_t StepPlan::hash() const {
  return hash_fields(layer.index(), std::visit([](const auto& own) { return hash_of(own); }, layer),
                     hash_of(paging()), limits.num_blocks, limits.max_tokens, limits.max_seqs,
                     limits.max_kv_len, limits.max_threads.value_or(1));
}

}  // namespace octavo
