#include "octavo/attention.h"

#include "bound_step.h"
#include "core/validate.h"
#include "cpu/operations.h"
#include "cuda/operations.h"
#include "octavo/runtime.h"

namespace octavo {
namespace {

// The channels that a row of the cache holds.
std::int64_t channels_of(const Check& check, Name name, const View& cache) {
  const std::int64_t size = cache.shape[3];
  if (cache.dtype != DType::kUInt8) return size;
  constexpr std::int64_t kGroupBytes = stored_size(KvFormat::kNvfp4, kNvfp4Group);
  if (size % kGroupBytes != 0 || size > kMaxHeadDim) {
    check.fail(name, " has rows of ", size, " bytes, but NVFP4 takes ", kGroupBytes, " for each ",
               kNvfp4Group, " of up to ", kMaxHeadDim, " channels");
  }
  return detail::nvfp4_channels(size);
}

AttentionSpec spec_of(const Check& check, const View& k_cache, const View& v_cache, DType dtype,
                      std::optional<std::int64_t> q_heads, const Variant& variant = {}) {
  const std::initializer_list<Dim> dims = {{"blocks"}, {"block_size"}, {"kv_heads"}, {"head_dim"}};
  check.array(
      "k_cache", k_cache,
      {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3, DType::kUInt8},
      dims);
  check.array("v_cache", v_cache, {k_cache.dtype}, dims);
  KvFormat format = KvFormat::kPlain;
  if (k_cache.dtype == DType::kFloat8E4M3) format = KvFormat::kFp8E4M3;
  if (k_cache.dtype == DType::kUInt8) format = KvFormat::kNvfp4;
  const AttentionSpec spec{.q_heads = q_heads.value_or(k_cache.shape[2]),
                           .kv_heads = k_cache.shape[2],
                           .head_dim = channels_of(check, "k_cache", k_cache),
                           .v_head_dim = channels_of(check, "v_cache", v_cache),
                           .block_size = k_cache.shape[1],
                           .dtype = format == KvFormat::kPlain ? k_cache.dtype : dtype,
                           .kv_format = format,
                           .variant = variant};
  validate_spec(check, spec);
  return spec;
}

void run_step(const BoundStep& bound, const View& q, const View& k_cache, const View& v_cache,
              const MutableView& out, const RunOptions& options) {
  const Check& check = bound.check;
  const LayerSpec& spec = bound.spec;
  check.rows("q", q, {spec.dtype},
             {bound.tokens(), {"q_heads", spec.q_heads}, {"head_dim", spec.head_dim}});
  validate_caches(check, spec, bound.limits.num_blocks, k_cache, v_cache);
  validate_scales(check, spec, options.kv_scales);
  if (options.sinks)
    validate_per_head(check, spec, "sinks", *options.sinks, /*allows_minus_infinity=*/true);
  if (options.alibi_slopes)
    validate_per_head(check, spec, "alibi_slopes", *options.alibi_slopes,
                      /*allows_minus_infinity=*/false);
  bound.attend(q, k_cache, v_cache, out, options, std::nullopt,
               {{"q", q},
                {"k_cache", k_cache},
                {"v_cache", v_cache},
                {"sinks", options.sinks},
                {"alibi_slopes", options.alibi_slopes},
                {"k_scale", options.kv_scales.k},
                {"v_scale", options.kv_scales.v}});
}

}  // namespace

void Binding::append(const View& k, const View& v, const MutableView& k_cache,
                     const MutableView& v_cache, const KvScales& scales) const {
  const BoundStep bound(Check("append"), bound_);
  validate_append(bound.check, bound.spec, bound.limits.num_blocks, bound.tokens(), k, v, k_cache,
                  v_cache, scales);
  bound.check_output("k_cache", k_cache, {});
  bound.check_output("v_cache", v_cache, {});
  bound.append({{k, k_cache, scales.k}, {v, v_cache, scales.v}});
}

void Binding::run(const View& q, const View& k_cache, const View& v_cache, const MutableView& out,
                  const RunOptions& options) const {
  run_step(BoundStep(Check("run"), bound_), q, k_cache, v_cache, out, options);
}

void Binding::check() const { BoundStep(Check("check"), bound_).check_faults(); }

Description Binding::describe() const { return BoundStep(Check("describe"), bound_).describe(); }

void attention(const View& q, const View& k_cache, const View& v_cache, const Batch& batch,
               const MutableView& out, const RunOptions& options, const Variant& variant) {
  const Check check("attention", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"q_heads"}, {"head_dim"}});
  const AttentionSpec spec = spec_of(check, k_cache, v_cache, q.dtype, q.shape[1], variant);
  run_step(BoundStep(check, spec, batch, q, k_cache.shape[0]), q, k_cache, v_cache, out, options);
}

void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const KvScales& scales) {
  const Check check("append_kv", k_cache.device);
  check.dtype("k", k.dtype, kFloatDTypes);
  const AttentionSpec spec = spec_of(check, k_cache, v_cache, k.dtype, std::nullopt);
  validate_append(check, spec, k_cache.shape[0], {"tokens"}, k, v, k_cache, v_cache, scales);
  validate_slots(check, slots, k.shape[0], {{"k_cache", k_cache}, {"v_cache", v_cache}});
  append_to_slots(check, spec, {{k, k_cache, scales.k}, {v, v_cache, scales.v}}, slots);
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
  if (out.device.is_cuda()) return cuda::merge(check, outs, lses, out, lse);
  cpu::merge(outs, lses, out, lse, num_threads());
}

}  // namespace octavo
