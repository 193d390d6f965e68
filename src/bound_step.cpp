#include "bound_step.h"

#include <algorithm>
#include <cmath>

#include "core/access.h"
#include "core/batch_reader.h"
#include "core/key_list.h"
#include "core/scratch.h"
#include "core/validate.h"
#include "cpu/operations.h"
#include "cpu/tiling.h"
#include "octavo/runtime.h"

namespace octavo {
namespace {

// The tightest limits that admit the batch. Bad lengths are clamped, and refused before any use.
Limits limits_of(const Check& check, const LayerSpec& spec, const Batch& batch, const View& q,
                 std::int64_t num_blocks) {
  Limits limits{.num_blocks = num_blocks,
                .max_seqs = validate_batch_shape(check, batch),
                .max_threads = num_threads()};
  for (std::int64_t i = 0; i < limits.max_seqs; ++i) {
    const std::int64_t query_len = integer_at(batch.query_lens, i);
    if (query_len <= 0) continue;
    limits.max_tokens = std::min(limits.max_tokens + std::min(query_len, kMaxTokens), kMaxTokens);
    limits.max_kv_len = std::clamp(integer_at(batch.kv_lens, i), limits.max_kv_len, kMaxKvLen);
  }
  validate_limits(check, limits);
  validate_batch(check, spec, limits, batch);
  check.range("sum(query_lens)", limits.max_tokens, 0, q.shape[0], "the number of rows of q");
  return limits;
}

}  // namespace

std::size_t BoundStep::scratch_bytes(const LayerSpec& spec, const Limits& limits) {
  return Step(spec, limits, cpu::backend(spec, limits), nullptr).bytes();
}

std::span<std::byte> BoundStep::bind(const Check& check, const LayerSpec& spec,
                                     const Limits& limits, std::span<std::byte> scratch,
                                     const Batch& batch, bool split) {
  scratch = needed_part(check, scratch, scratch_bytes(spec, limits));
  validate_batch(check, spec, limits, batch);
  check.output("scratch", as_array(scratch),
               {{"query_lens", batch.query_lens},
                {"kv_lens", batch.kv_lens},
                {"block_table", batch.block_table},
                {"causal", batch.causal},
                {"ranges", batch.ranges},
                {"parents", batch.parents},
                {"q_starts", batch.q_starts},
                {"kv_starts", batch.kv_starts}});
  const auto threads = std::min<std::int64_t>(limits.max_threads.value_or(1), num_threads());
  Step(spec, limits, cpu::backend(spec, limits), scratch.data())
      .write(batch, static_cast<int>(threads), split);
  return scratch;
}

BoundStep::BoundStep(const Check& call, const LayerSpec& layer, const Limits& bounds,
                     std::span<std::byte> scratch, const View& block_table)
    : check(call),
      spec(layer),
      limits(bounds),
      table(block_table),
      scratch_(scratch),
      step(spec, limits, cpu::backend(spec, limits), scratch_.data()) {
  step.verify(check, table);
}

BoundStep::BoundStep(const Check& call, const LayerSpec& layer, const Batch& batch, const View& q,
                     std::int64_t num_blocks)
    : check(call),
      spec(layer),
      limits(limits_of(check, spec, batch, q, num_blocks)),
      table(batch.block_table),
      own_scratch_(std::make_unique_for_overwrite<std::byte[]>(scratch_bytes(spec, limits))),
      scratch_(own_scratch_.get(), scratch_bytes(spec, limits)),
      step(spec, limits, cpu::backend(spec, limits), scratch_.data()) {
  step.write(batch, static_cast<int>(limits.max_threads.value_or(1)), /*split=*/true);
}

void BoundStep::check_output(Name name, const View& view,
                             std::initializer_list<NamedView> inputs) const {
  check.output(name, view, inputs);
  check.output(name, view, {{"scratch", as_array(scratch_)}, {"block_table", table}});
}

void BoundStep::check_scratch(std::initializer_list<NamedView> inputs) const {
  check.output("scratch", as_array(scratch_), inputs);
}

void BoundStep::check_table() const {
  for (const Request& request : step.requests())
    validate_pages(check, spec, limits, table, request.table_row, request.grid.keys);
}

View BoundStep::slots() const {
  for (const Request& request : step.requests()) {
    const Sequence& sequence = request.sequence;
    if (sequence.context() < 0) {
      check.fail("kv_lens[", request.table_row, "] is ", sequence.kv_len,
                 ", but must count the step's own ", sequence.query_len, " tokens");
    }
    if (const KeyRange own = sequence.own(); !own.empty()) {
      validate_pages(check, spec, limits, table, request.table_row,
                     local_keys(spec.shard, own.begin, own.end));
    }
  }
  return step.slots(check, table);
}

void BoundStep::append_latent(const NamedView& rows, Name cache_name,
                              const MutableView& cache) const {
  validate_latent_append(check, spec, limits.num_blocks, tokens(), rows, {cache_name, cache});
  check_output(cache_name, cache, {});
  cpu::append(spec, {{.rows = with_head_axis(rows.view), .cache = with_head_axis(cache)}}, slots(),
              step.threads());
}

void BoundStep::attend(const View& q, const View& k_cache, const View& v_cache,
                       const MutableView& out, const RunOptions& options,
                       const std::optional<View>& indices,
                       std::initializer_list<NamedView> inputs) const {
  const Dim rows{"tokens", q.shape[0]};
  const Dim heads{spec.latent() ? "heads" : "q_heads", spec.q_heads};
  check_scratch(inputs);
  check.rows("out", out, {spec.dtype, DType::kFloat32},
             {rows, heads, {spec.latent() ? "v_dim" : "v_head_dim", spec.v_dim()}});
  check_output("out", out, inputs);
  if (options.lse) {
    check.array("lse", *options.lse, {DType::kFloat32}, {rows, heads});
    check_output("lse", *options.lse, inputs);
    check.output("lse", *options.lse, {{"out", out}});
  }
  const float scale =
      options.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(spec.head_dim))));
  if (!std::isfinite(scale)) check.fail("scale is ", scale, ", but must be finite");
  if (indices) {
    validate_lists(check, spec, limits, step.requests(), table, *indices);
  } else {
    check_table();
  }

  cpu::run({.spec = spec,
            .q = q,
            .k_cache = k_cache,
            .v_cache = v_cache,
            .table = table,
            .indices = indices,
            .scale = scale,
            .options = options,
            .output = {out, options.lse},
            .step = step});
}

Description BoundStep::describe() const {
  Description description{.tokens = step.tokens(),
                          .threads = step.threads(),
                          .tasks = step.totals().tasks,
                          .sequences = {}};
  for (const Request& request : step.requests())
    description.sequences.push_back(octavo::describe(spec, request, step.visibility(request)));
  return description;
}

}  // namespace octavo
