#include "octavo/plan.h"

#include <algorithm>
#include <cmath>

#include "core/access.h"
#include "core/batch_reader.h"
#include "core/step.h"
#include "core/validate.h"
#include "cpu/operations.h"
#include "cpu/tiling.h"
#include "octavo/runtime.h"

namespace octavo {
namespace {

View bytes_of(std::span<std::byte> scratch) {
  return {scratch.data(), DType::kUInt8, {std::ssize(scratch)}};
}

Step step_in(const Plan& plan, std::span<std::byte> scratch) {
  return {plan.spec(), plan.limits(), cpu::backend(plan.spec()), scratch};
}

Step bound_step(const Check& check, const Plan& plan, std::span<std::byte> scratch,
                const View& table) {
  const Step step = step_in(plan, scratch);
  step.verify(check, table);
  return step;
}

// The table is borrowed, so it may have changed since bind.
void validate_table(const Check& check, const Plan& plan, const Step& step, const View& table) {
  for (const Request& request : step.requests()) {
    validate_pages(check, plan.spec(), plan.limits(), table, request.table_row, request.grid.keys);
  }
}

}  // namespace

Plan::Plan(const AttentionSpec& spec, const Limits& limits) : spec_(spec), limits_(limits) {
  const Check check("Plan");
  validate_spec(check, spec);
  validate_limits(check, limits);
  limits_.max_threads = limits.max_threads.value_or(num_threads());
}

std::size_t Plan::scratch_bytes() const {
  return Step::scratch_bytes(spec_, limits_, cpu::backend(spec_));
}

Binding Plan::bind(std::span<std::byte> scratch, const Batch& batch) const {
  const Check check("bind");
  const std::size_t needed = scratch_bytes();
  if (scratch.size() < needed) {
    check.fail("scratch has ", scratch.size(), " bytes, but the plan needs ", needed);
  }
  scratch = scratch.first(needed);
  validate_batch(check, spec_, limits_, batch);
  check.output("scratch", bytes_of(scratch),
               {{"query_lens", batch.query_lens},
                {"kv_lens", batch.kv_lens},
                {"block_table", batch.block_table},
                {"causal", batch.causal},
                {"ranges", batch.ranges},
                {"parents", batch.parents}});
  const auto threads = std::min<std::int64_t>(limits_.max_threads.value_or(1), num_threads());
  step_in(*this, scratch).write(batch, static_cast<int>(threads), split_);
  return {*this, scratch, batch.block_table};
}

void Binding::append(const View& k, const View& v, const MutableView& k_cache,
                     const MutableView& v_cache, const KvScales& scales) const {
  const Check check("append");
  const Step step = bound_step(check, plan_, scratch_, table_);
  const std::int64_t num_blocks = plan_.limits().num_blocks;
  validate_append(check, plan_.spec(), num_blocks, {"tokens", step.tokens(), true}, k, v, k_cache,
                  v_cache, scales);
  check.output("k_cache", k_cache, {{"scratch", bytes_of(scratch_)}, {"block_table", table_}});
  check.output("v_cache", v_cache, {{"scratch", bytes_of(scratch_)}, {"block_table", table_}});
  validate_table(check, plan_, step, table_);
  const View slots = step.slots(check, table_);
  cpu::append(k, v, k_cache, v_cache, slots, scales, step.threads());
}

void Binding::run(const View& q, const View& k_cache, const View& v_cache, const MutableView& out,
                  const RunOptions& options) const {
  const Check check("run");
  const AttentionSpec& spec = plan_.spec();
  const Step step = bound_step(check, plan_, scratch_, table_);
  const Dim heads{"q_heads", spec.q_heads};
  check.rows("q", q, {spec.dtype},
             {{"tokens", step.tokens(), true}, heads, {"head_dim", spec.head_dim}});
  validate_caches(check, spec, plan_.limits().num_blocks, k_cache, v_cache);

  validate_scales(check, spec, options.kv_scales);
  if (options.sinks) validate_per_head(check, spec, "sinks", *options.sinks, true);
  if (options.alibi_slopes)
    validate_per_head(check, spec, "alibi_slopes", *options.alibi_slopes, false);

  const Dim tokens{"tokens", q.shape[0]};
  const std::initializer_list<NamedView> inputs = {{"q", q},
                                                   {"k_cache", k_cache},
                                                   {"v_cache", v_cache},
                                                   {"block_table", table_},
                                                   {"sinks", options.sinks},
                                                   {"alibi_slopes", options.alibi_slopes},
                                                   {"k_scale", options.kv_scales.k},
                                                   {"v_scale", options.kv_scales.v}};
  check.output("scratch", bytes_of(scratch_), inputs);
  check.rows("out", out, {spec.dtype, DType::kFloat32},
             {tokens, heads, {"v_head_dim", spec.v_dim()}});
  check.output("out", out, inputs);
  check.output("out", out, {{"scratch", bytes_of(scratch_)}});
  if (options.lse) {
    check.array("lse", *options.lse, {DType::kFloat32}, {tokens, heads});
    check.output("lse", *options.lse, inputs);
    check.output("lse", *options.lse, {{"scratch", bytes_of(scratch_)}, {"out", out}});
  }
  const float scale =
      options.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(spec.head_dim))));
  if (!std::isfinite(scale)) check.fail("scale is ", scale, ", but must be finite");
  validate_table(check, plan_, step, table_);

  cpu::run({.spec = spec,
            .q = q,
            .k_cache = k_cache,
            .v_cache = v_cache,
            .table = table_,
            .scale = scale,
            .options = options,
            .output = {out, options.lse},
            .step = step});
}

Description Binding::describe() const {
  const Step step = bound_step(Check("describe"), plan_, scratch_, table_);
  Description description{.tokens = step.tokens(),
                          .threads = step.threads(),
                          .tasks = step.totals().tasks,
                          .sequences = {}};
  for (const Request& request : step.requests()) {
    description.sequences.push_back(
        octavo::describe(plan_.spec(), request, step.visibility(request)));
  }
  return description;
}

}  // namespace octavo
