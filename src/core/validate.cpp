#include "core/validate.h"

#include "core/access.h"

namespace octavo {
namespace {

void validate_head_dim(const Check& check, Name name, std::int64_t size) {
  if (size < kHeadDimStep || size > kMaxHeadDim || size % kHeadDimStep != 0) {
    check.fail(name, " is ", size, ", but must be a multiple of ", kHeadDimStep, " from ",
               kHeadDimStep, " to ", kMaxHeadDim);
  }
}

}  // namespace

void validate_spec(const Check& check, const AttentionSpec& spec) {
  check.range("q_heads", spec.q_heads, 1, kMaxHeads);
  check.range("kv_heads", spec.kv_heads, 1, kMaxHeads);
  if (spec.q_heads % spec.kv_heads != 0) {
    check.fail("q_heads is ", spec.q_heads, ", but must be a multiple of kv_heads, ",
               spec.kv_heads);
  }
  validate_head_dim(check, "head_dim", spec.head_dim);
  validate_head_dim(check, "v_head_dim", spec.v_dim());
  check.range("block_size", spec.block_size, 1, kMaxKvLen);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
}

void validate_limits(const Check& check, const Limits& limits) {
  check.range("num_blocks", limits.num_blocks, 0, kMaxBlocks);
  check.range("max_tokens", limits.max_tokens, 0, kMaxTokens);
  check.range("max_seqs", limits.max_seqs, 0, kMaxSeqs);
  check.range("max_kv_len", limits.max_kv_len, 0, kMaxKvLen);
  check.range("max_threads", limits.max_threads.value_or(1), 1, kMaxThreads);
}

std::int64_t validate_batch_shape(const Check& check, const Batch& batch) {
  check.integers("query_lens", batch.query_lens, {{"seqs"}});
  const Dim seqs{"seqs", batch.query_lens.shape[0]};
  check.integers("kv_lens", batch.kv_lens, {seqs});
  check.integers("block_table", batch.block_table, {seqs, {"max_blocks"}});
  if (const auto* flags = std::get_if<View>(&batch.causal)) {
    check.array("causal", *flags, {DType::kBool, DType::kUInt8, DType::kInt32, DType::kInt64},
                {seqs});
  }
  const std::int64_t count = batch.num_seqs.value_or(seqs.size);
  check.range("num_seqs", count, 0, seqs.size, "the length of query_lens");
  check.range("the number of sequences", count, 0, kMaxSeqs);
  return count;
}

void validate_batch(const Check& check, const AttentionSpec& spec, const Limits& limits,
                    const Batch& batch) {
  const std::int64_t count = validate_batch_shape(check, batch);
  check.range("the number of sequences", count, 0, limits.max_seqs, "the plan's max_seqs");
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t query_len = integer_at(batch.query_lens, i);
    check.range({"query_lens", i}, query_len, 0, kMaxTokens);
    if (query_len == 0) continue;
    tokens += query_len;
    const std::int64_t kv_len = integer_at(batch.kv_lens, i);
    check.range({"kv_lens", i}, kv_len, 0, kMaxKvLen);
    check.range({"kv_lens", i}, kv_len, 0, limits.max_kv_len, "the plan's max_kv_len");
    if (ceil_div(kv_len, spec.block_size) > batch.block_table.shape[1]) {
      check.fail("kv_lens[", i, "] is ", kv_len, ", but a row of block_table holds only ",
                 batch.block_table.shape[1], " pages of ", spec.block_size, " tokens");
    }
    validate_pages(check, spec, limits, batch.block_table, i, needed_keys(sequence_at(batch, i)));
  }
  check.range("sum(query_lens)", tokens, 0, kMaxTokens);
  check.range("sum(query_lens)", tokens, 0, limits.max_tokens, "the plan's max_tokens");
}

Sequence sequence_at(const Batch& batch, std::int64_t index) {
  const auto* flags = std::get_if<View>(&batch.causal);
  const bool causal = flags != nullptr ? integer_at(*flags, index) != 0 : get<bool>(batch.causal);
  return {.query_len = static_cast<std::int32_t>(integer_at(batch.query_lens, index)),
          .kv_len = static_cast<std::int32_t>(integer_at(batch.kv_lens, index)),
          .causal = causal ? 1 : 0};
}

void validate_pages(const Check& check, const AttentionSpec& spec, const Limits& limits,
                    const View& table, std::int64_t row, KeyRange keys) {
  if (keys.empty()) return;
  const std::int64_t last = (keys.end - 1) / spec.block_size;
  for (std::int64_t column = keys.begin / spec.block_size; column <= last; ++column) {
    const std::int64_t page = integer_at(table, row, column);
    if (page < 0 || page >= limits.num_blocks) {
      check.fail("block_table[", row, "][", column, "] is ", page,
                 ", but a page that a query sees must be at least 0 and below num_blocks, ",
                 limits.num_blocks);
    }
  }
}

void validate_slots(const Check& check, const View& slots, std::int64_t num_blocks,
                    std::int64_t block_size) {
  for (std::int64_t token = 0; token < slots.shape[0]; ++token) {
    const std::int64_t slot = integer_at(slots, token);
    if (slot >= num_blocks * block_size) {
      check.fail("slots[", token, "] is ", slot, ", but must be below ", num_blocks * block_size,
                 " (", num_blocks, " pages of ", block_size, "); use -1 for a padding token");
    }
  }
}

void validate_caches(const Check& check, const AttentionSpec& spec, std::int64_t num_blocks,
                     const View& k_cache, const View& v_cache) {
  const Dim blocks{"blocks", num_blocks, true};
  const Dim tokens{"block_size", spec.block_size};
  const Dim heads{"kv_heads", spec.kv_heads};
  check.rows("k_cache", k_cache, {spec.dtype},
             {blocks, tokens, heads, {"head_dim", spec.head_dim}});
  check.rows("v_cache", v_cache, {spec.dtype},
             {blocks, tokens, heads, {"v_head_dim", spec.v_dim()}});
}

void validate_append(const Check& check, const AttentionSpec& spec, std::int64_t num_blocks,
                     Dim tokens, const View& k, const View& v, const View& k_cache,
                     const View& v_cache) {
  validate_caches(check, spec, num_blocks, k_cache, v_cache);
  const Dim heads{"kv_heads", spec.kv_heads};
  check.rows("k", k, {spec.dtype}, {tokens, heads, {"head_dim", spec.head_dim}});
  check.rows("v", v, {spec.dtype}, {{"tokens", k.shape[0]}, heads, {"v_head_dim", spec.v_dim()}});
  check.output("k_cache", k_cache, {{"k", k}, {"v", v}, {"v_cache", v_cache}});
  check.output("v_cache", v_cache, {{"k", k}, {"v", v}});
}

}  // namespace octavo
