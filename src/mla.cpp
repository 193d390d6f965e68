#include "octavo/mla.h"

#include "bound_step.h"
#include "core/access.h"
#include "core/validate.h"

namespace octavo {
namespace {

// `rows` is q or kv, whose dtype and shape have been checked.
MlaSpec spec_of(const Check& check, const View& rows, const View& kv_cache, std::int64_t v_dim) {
  check.array("kv_cache", kv_cache, {rows.dtype, DType::kUInt8},
              {{"blocks"}, {"block_size"}, {"row_size"}});
  return {.heads = 1,
          .head_dim = rows.shape[rows.rank - 1],
          .v_dim = v_dim,
          .block_size = kv_cache.shape[1],
          .dtype = rows.dtype,
          .kv_format = kv_cache.dtype == DType::kUInt8 ? KvFormat::kFp8DsMla : KvFormat::kPlain};
}

void run_step(const BoundStep& bound, const View& q, const View& kv_cache, const MutableView& out,
              const MlaOptions& options) {
  const Check& check = bound.check;
  const LayerSpec& spec = bound.spec;
  check.rows("q", q, {spec.dtype},
             {bound.tokens(), {"heads", spec.q_heads}, {"head_dim", spec.head_dim}});
  validate_latent_cache(check, spec, bound.limits.num_blocks, {"kv_cache", kv_cache});
  if (options.indices && !spec.sparse())
    check.fail("indices is given, but the spec has no topk, which makes it dense");
  if (!options.indices && spec.sparse())
    check.fail("indices is missing, but the spec's topk of ", spec.topk, " makes it sparse");
  if (options.indices) {
    check.integers("indices", *options.indices, {bound.tokens(), {"topk"}});
    check.range("the last size of indices", options.indices->shape[1], 0, spec.topk,
                "the spec's topk");
  }
  const View cache = with_head_axis(kv_cache);
  bound.attend(q, cache, cache, out, {.scale = options.scale, .lse = options.lse}, options.indices,
               {{"q", q}, {"kv_cache", kv_cache}, {"indices", options.indices}});
}

}  // namespace

void MlaBinding::append(const View& kv, const MutableView& kv_cache) const {
  BoundStep(Check("append"), bound_).append_latent({"kv", kv}, "kv_cache", kv_cache);
}

void MlaBinding::run(const View& q, const View& kv_cache, const MutableView& out,
                     const MlaOptions& options) const {
  run_step(BoundStep(Check("run"), bound_), q, kv_cache, out, options);
}

void MlaBinding::check() const { BoundStep(Check("check"), bound_).check_faults(); }

Description MlaBinding::describe() const { return BoundStep(Check("describe"), bound_).describe(); }

void mla_attention(const View& q, const View& kv_cache, const Batch& batch, const MutableView& out,
                   const MlaOptions& options) {
  const Check check("mla_attention", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"heads"}, {"head_dim"}});
  check.array("out", out, {q.dtype, DType::kFloat32}, {{"tokens"}, {"heads"}, {"v_dim"}});
  MlaSpec spec = spec_of(check, q, kv_cache, out.shape[2]);
  spec.heads = q.shape[1];
  if (options.indices) {
    check.integers("indices", *options.indices, {{"tokens"}, {"topk"}});
    check.range("the last size of indices", options.indices->shape[1], 0, kMaxTopk);
    spec.topk = std::max<std::int64_t>(options.indices->shape[1], 1);
  }
  validate_spec(check, spec);
  run_step(BoundStep(check, spec, batch, q, kv_cache.shape[0]), q, kv_cache, out, options);
}

void append_mla(const View& kv, const MutableView& kv_cache, const View& slots,
                std::int64_t v_dim) {
  const Check check("append_mla", kv_cache.device);
  check.array("kv", kv, kFloatDTypes, {{"tokens"}, {"head_dim"}});
  MlaSpec spec = spec_of(check, kv, kv_cache, v_dim);
  if (spec.kv_format == KvFormat::kPlain) spec.v_dim = spec.head_dim;
  validate_spec(check, spec);
  validate_latent_append(check, spec, kv_cache.shape[0], {"tokens"}, {"kv", kv},
                         {"kv_cache", kv_cache});
  validate_slots(check, slots, kv.shape[0], {{"kv_cache", kv_cache}});
  append_to_slots(check, spec, {{.rows = with_head_axis(kv), .cache = with_head_axis(kv_cache)}},
                  slots);
}

}  // namespace octavo
