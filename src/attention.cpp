#include "octavo/attention.h"

#include <algorithm>
#include <memory>

#include "core/access.h"
#include "core/batch_reader.h"
#include "core/validate.h"
#include "cpu/operations.h"
#include "octavo/runtime.h"

namespace octavo {
namespace {

AttentionSpec spec_of(const Check& check, const View& k_cache, const View& v_cache, DType dtype,
                      std::optional<std::int64_t> q_heads, const Variant& variant = {}) {
  const std::initializer_list<Dim> dims = {{"blocks"}, {"block_size"}, {"kv_heads"}, {"head_dim"}};
  check.array("k_cache", k_cache,
              {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3}, dims);
  check.array("v_cache", v_cache, {k_cache.dtype}, dims);
  const bool fp8 = k_cache.dtype == DType::kFloat8E4M3;
  const AttentionSpec spec{.q_heads = q_heads.value_or(k_cache.shape[2]),
                           .kv_heads = k_cache.shape[2],
                           .head_dim = k_cache.shape[3],
                           .v_head_dim = v_cache.shape[3],
                           .block_size = k_cache.shape[1],
                           .dtype = fp8 ? dtype : k_cache.dtype,
                           .kv_format = fp8 ? KvFormat::kFp8E4M3 : KvFormat::kPlain,
                           .variant = variant};
  validate_spec(check, spec);
  return spec;
}

// The tightest limits that admit the batch. Bad lengths are clamped here and refused later.
Limits limits_of(const Check& check, const Batch& batch, std::int64_t num_blocks) {
  Limits limits{.num_blocks = num_blocks, .max_seqs = validate_batch_shape(check, batch)};
  for (std::int64_t i = 0; i < limits.max_seqs; ++i) {
    const std::int64_t query_len = integer_at(batch.query_lens, i);
    if (query_len <= 0) continue;
    limits.max_tokens = std::min(limits.max_tokens + std::min(query_len, kMaxTokens), kMaxTokens);
    limits.max_kv_len = std::clamp(integer_at(batch.kv_lens, i), limits.max_kv_len, kMaxKvLen);
  }
  return limits;
}

}  // namespace

void attention(const View& q, const View& k_cache, const View& v_cache, const Batch& batch,
               const MutableView& out, const RunOptions& options, const Variant& variant) {
  const Check check("attention");
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"q_heads"}, {"head_dim"}});
  const AttentionSpec spec = spec_of(check, k_cache, v_cache, q.dtype, q.shape[1], variant);
  const Limits limits = limits_of(check, batch, k_cache.shape[0]);
  validate_batch(check, spec, limits, batch);
  check.range("sum(query_lens)", limits.max_tokens, 0, q.shape[0], "the number of rows of q");

  const Plan plan(spec, limits);
  const std::size_t bytes = plan.scratch_bytes();
  const auto scratch = std::make_unique_for_overwrite<std::byte[]>(bytes);
  plan.bind({scratch.get(), bytes}, batch).run(q, k_cache, v_cache, out, options);
}

void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const KvScales& scales) {
  const Check check("append_kv");
  check.dtype("k", k.dtype, kFloatDTypes);
  const AttentionSpec spec = spec_of(check, k_cache, v_cache, k.dtype, std::nullopt);
  const std::int64_t num_blocks = k_cache.shape[0];
  check.range("the number of blocks", num_blocks, 0, kMaxBlocks);
  validate_append(check, spec, num_blocks, {"tokens"}, k, v, k_cache, v_cache, scales);
  check.range("the number of tokens", k.shape[0], 0, kMaxTokens);
  check.integers("slots", slots, {{"tokens", k.shape[0]}});
  check.output("k_cache", k_cache, {{"slots", slots}});
  check.output("v_cache", v_cache, {{"slots", slots}});
  validate_slots(check, slots, num_blocks, spec.block_size);
  cpu::append(k, v, k_cache, v_cache, slots, scales, num_threads());
}

void merge_states(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
                  const MutableView& lse) {
  const Check check("merge_states");
  if (outs.empty() || outs.size() != lses.size()) {
    check.fail("outs has ", outs.size(), " parts and lses ", lses.size(),
               ", but they must have the same number, and at least one");
  }
  const View& first = outs[0];
  check.array({"outs", 0}, first, kFloatDTypes, {{"tokens"}, {"heads"}, {"dim"}});
  const Dim tokens{"tokens", first.shape[0]};
  const Dim heads{"heads", first.shape[1]};
  const Dim dim{"dim", first.shape[2]};
  check.range("the last size of outs[0]", dim.size, 1, kMaxHeadDim);
  check.rows("out", out, {first.dtype, DType::kFloat32}, {tokens, heads, dim});
  check.array("lse", lse, {DType::kFloat32}, {tokens, heads});
  for (std::int64_t i = 0; i < std::ssize(outs); ++i) {
    check.rows({"outs", i}, outs[i], {first.dtype}, {tokens, heads, dim});
    check.array({"lses", i}, lses[i], {DType::kFloat32}, {tokens, heads});
    check.output("out", out, {{{"outs", i}, outs[i]}, {{"lses", i}, lses[i]}});
    check.output("lse", lse, {{{"outs", i}, outs[i]}, {{"lses", i}, lses[i]}, {"out", out}});
  }
  cpu::merge(outs, lses, out, lse, num_threads());
}

}  // namespace octavo
