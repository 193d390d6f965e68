#include "recurrent/validate.h"

#include "core/access.h"
#include "core/rules.h"

namespace octavo::recurrent {
namespace {

void validate_slot(const Check& check, Name name, std::int64_t slot, std::int64_t num_slots) {
  if (slot >= num_slots) {
    check.fail(name, " is ", slot, ", but must be below the number of slots, ", num_slots,
               "; use -1 for none");
  }
}

// Checks the entries that belong to the tokens of one live sequence.
void validate_tokens(const Check& check, const Batch& batch, std::int64_t num_slots,
                     std::int64_t first, std::int64_t end) {
  if (batch.save_slots) {
    validate_entries(check, "save_slots", *batch.save_slots, end);
    for (std::int64_t token = first; token < end && on_host(*batch.save_slots); ++token) {
      validate_slot(check, {"save_slots", token}, integer_at(*batch.save_slots, token), num_slots);
    }
  }
  if (batch.parents) {
    validate_entries(check, "parents", *batch.parents, end);
    for (std::int64_t token = first; token < end && on_host(*batch.parents); ++token) {
      const std::int64_t parent = integer_at(*batch.parents, token);
      if (parent != token - first - 1) {
        check.fail("parents[", token, "] is ", parent, ", but must be ", token - first - 1,
                   ": a recurrent layer takes chains of tokens, not trees");
      }
    }
  }
}

void validate_overlaps(const Check& check, const Outputs& outputs,
                       std::initializer_list<NamedView> inputs) {
  check.output("state", outputs.state, inputs);
  check.output("out", outputs.out, inputs);
  check.output("out", outputs.out, {{"state", outputs.state}});
  check.output("scratch", outputs.scratch, inputs);
  check.output("scratch", outputs.scratch, {{"state", outputs.state}, {"out", outputs.out}});
}

}  // namespace

void validate_spec(const Check& check, const GatedDeltaSpec& spec) {
  validate_heads(check, {"v_heads", spec.v_heads}, {"k_heads", spec.k_heads});
  check.range("k_dim", spec.k_dim, 1, kMaxStateDim);
  check.range("v_dim", spec.v_dim, 1, kMaxStateDim);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
}

void validate_spec(const Check& check, const Mamba2Spec& spec) {
  validate_heads(check, {"heads", spec.heads}, {"groups", spec.groups});
  check.range("head_dim", spec.head_dim, 1, kMaxStateDim);
  check.range("state_dim", spec.state_dim, 1, kMaxStateDim);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
}

void validate_spec(const Check& check, const Conv1dSpec& spec) {
  check.range("channels", spec.channels, 1, kMaxConvChannels);
  check.range("width", spec.width, 1, kMaxConvWidth);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
}

void validate_limits(const Check& check, const RecurrentLimits& limits) {
  check.range("num_slots", limits.num_slots, 0, kMaxStateSlots);
  validate_step_limits(check, limits);
}

RecurrentLimits validate_batch(const Check& check, const RecurrentLimits& limits,
                               const Batch& batch) {
  check.integers("query_lens", batch.query_lens, {{"seqs"}});
  const Dim seqs{"seqs", batch.query_lens.shape[0]};
  if (!batch.state_slots)
    check.fail("the batch has no state_slots, but a recurrent layer needs them");
  check.integers("state_slots", *batch.state_slots, {seqs});
  check.flags("has_state", batch.has_state, seqs);
  if (batch.save_slots) check.integers("save_slots", *batch.save_slots, {{"tokens"}});
  if (batch.parents) check.integers("parents", *batch.parents, {{"tokens"}});

  RecurrentLimits used = limits;
  used.max_seqs = validate_sequences(check, batch, limits.max_seqs);
  if (!on_host(batch.query_lens)) return used;
  const View& slots = *batch.state_slots;
  used.max_tokens = 0;
  for (std::int64_t i = 0; i < used.max_seqs; ++i) {
    const std::int64_t query_len = integer_at(batch.query_lens, i);
    check.range({"query_lens", i}, query_len, 0, kMaxTokens);
    const std::int64_t first = used.max_tokens;
    used.max_tokens += query_len;
    const std::int64_t slot = query_len > 0 && on_host(slots) ? integer_at(slots, i) : -1;
    if (slot < 0 || used.max_tokens > limits.max_tokens) continue;
    validate_slot(check, {"state_slots", i}, slot, limits.num_slots);
    validate_tokens(check, batch, limits.num_slots, first, used.max_tokens);
  }
  validate_token_count(check, used.max_tokens, limits.max_tokens);
  return used;
}

bool slots_on_host(const Batch& batch) {
  return all_on_host({{"query_lens", batch.query_lens},
                      {"state_slots", batch.state_slots},
                      {"has_state", batch.has_state},
                      {"save_slots", batch.save_slots}});
}

void validate_run(const Check& check, const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in,
                  const Outputs& outputs) {
  const Dim k_heads{"k_heads", spec.k_heads};
  const Dim v_heads{"v_heads", spec.v_heads};
  const Dim k_dim{"k_dim", spec.k_dim};
  const Dim v_dim{"v_dim", spec.v_dim};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("q", in.q, {spec.dtype}, {at_least("tokens", outputs.tokens), k_heads, k_dim});
  const Dim tokens{"tokens", in.q.shape[0]};
  check.rows("k", in.k, {spec.dtype}, {tokens, k_heads, k_dim});
  check.rows("v", in.v, {spec.dtype}, {tokens, v_heads, v_dim});
  check.array("g", in.g, or_float32, {tokens, v_heads});
  check.array("beta", in.beta, or_float32, {tokens, v_heads});
  validate_score_scale(check, in.scale);
  check.rows("state", outputs.state, {DType::kFloat32},
             {at_least("slots", outputs.slots), v_heads, k_dim, v_dim});
  check.rows("out", outputs.out, or_float32, {tokens, v_heads, v_dim});
  validate_overlaps(check, outputs,
                    {{"q", in.q}, {"k", in.k}, {"v", in.v}, {"g", in.g}, {"beta", in.beta}});
}

void validate_run(const Check& check, const Mamba2Spec& spec, const Mamba2Spec::Inputs& in,
                  const Outputs& outputs) {
  const Dim heads{"heads", spec.heads};
  const Dim groups{"groups", spec.groups};
  const Dim head_dim{"head_dim", spec.head_dim};
  const Dim state_dim{"state_dim", spec.state_dim};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("x", in.x, {spec.dtype}, {at_least("tokens", outputs.tokens), heads, head_dim});
  const Dim tokens{"tokens", in.x.shape[0]};
  check.array("dt", in.dt, or_float32, {tokens, heads});
  check.array("A", in.A, or_float32, {heads});
  check.rows("B", in.B, {spec.dtype}, {tokens, groups, state_dim});
  check.rows("C", in.C, {spec.dtype}, {tokens, groups, state_dim});
  if (in.D) check.array("D", *in.D, or_float32, {heads});
  check.rows("state", outputs.state, {DType::kFloat32},
             {at_least("slots", outputs.slots), heads, head_dim, state_dim});
  check.rows("out", outputs.out, or_float32, {tokens, heads, head_dim});
  validate_overlaps(
      check, outputs,
      {{"x", in.x}, {"dt", in.dt}, {"A", in.A}, {"B", in.B}, {"C", in.C}, {"D", in.D}});
}

void validate_run(const Check& check, const Conv1dSpec& spec, const Conv1dSpec::Inputs& in,
                  const Outputs& outputs) {
  const Dim channels{"channels", spec.channels};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("x", in.x, {spec.dtype}, {at_least("tokens", outputs.tokens), channels});
  check.array("weight", in.weight, or_float32, {channels, {"width", spec.width}});
  if (in.bias) check.array("bias", *in.bias, or_float32, {channels});
  check.array("state", outputs.state, or_float32,
              {at_least("slots", outputs.slots), {"width - 1", spec.width - 1}, channels});
  check.rows("out", outputs.out, or_float32, {{"tokens", in.x.shape[0]}, channels});
  validate_overlaps(check, outputs, {{"x", in.x}, {"weight", in.weight}, {"bias", in.bias}});
}

}  // namespace octavo::recurrent
