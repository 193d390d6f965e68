#include "octavo/recurrent.h"

#include <algorithm>

#include "ops/rules.h"

namespace octavo {
namespace {

void run_step(const StepCall& call, const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in,
              const MutableView& state, const MutableView& out) {
  const Check& check = call.check;
  const Dim k_heads{"k_heads", spec.k_heads};
  const Dim v_heads{"v_heads", spec.v_heads};
  const Dim k_dim{"k_dim", spec.k_dim};
  const Dim v_dim{"v_dim", spec.v_dim};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("q", in.q, {spec.dtype}, {call.tokens(), k_heads, k_dim});
  const Dim tokens{"tokens", in.q.shape[0]};
  check.rows("k", in.k, {spec.dtype}, {tokens, k_heads, k_dim});
  check.rows("v", in.v, {spec.dtype}, {tokens, v_heads, v_dim});
  if (in.g.rank < 3) {
    check.array("g", in.g, or_float32, {tokens, v_heads});
  } else {
    check.rows("g", in.g, or_float32, {tokens, v_heads, k_dim});
  }
  check.array("beta", in.beta, or_float32, {tokens, v_heads});
  const float scale = score_scale(check, in.scale, spec.k_dim);
  check.rows("state", state, {DType::kFloat32},
             {at_least("slots", call.num_blocks()), v_heads, k_dim, v_dim});
  check.rows("out", out, or_float32, {tokens, v_heads, v_dim});
  call.check_overlaps({{"state", state}, {"out", out}},
                      {{"q", in.q}, {"k", in.k}, {"v", in.v}, {"g", in.g}, {"beta", in.beta}});
  call.run(Scan{call.step, in.q, in.k, in.v, in.beta, in.g, {}, scale, state, out});
}

void run_step(const StepCall& call, const Mamba2Spec& spec, const Mamba2Spec::Inputs& in,
              const MutableView& state, const MutableView& out) {
  const Check& check = call.check;
  const Dim heads{"heads", spec.heads};
  const Dim groups{"groups", spec.groups};
  const Dim head_dim{"head_dim", spec.head_dim};
  const Dim state_dim{"state_dim", spec.state_dim};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("x", in.x, {spec.dtype}, {call.tokens(), heads, head_dim});
  const Dim tokens{"tokens", in.x.shape[0]};
  check.array("dt", in.dt, or_float32, {tokens, heads});
  check.array("A", in.A, or_float32, {heads});
  check.rows("B", in.B, {spec.dtype}, {tokens, groups, state_dim});
  check.rows("C", in.C, {spec.dtype}, {tokens, groups, state_dim});
  if (in.D) check.array("D", *in.D, or_float32, {heads});
  check.rows("state", state, {DType::kFloat32},
             {at_least("slots", call.num_blocks()), heads, head_dim, state_dim});
  check.rows("out", out, or_float32, {tokens, heads, head_dim});
  call.check_overlaps(
      {{"state", state}, {"out", out}},
      {{"x", in.x}, {"dt", in.dt}, {"A", in.A}, {"B", in.B}, {"C", in.C}, {"D", in.D}});
  const View a_of_each_token(in.A.data, in.A.dtype, {tokens.size, spec.heads},
                             {0, in.A.strides[0]});
  call.run(Scan{call.step, in.C, in.B, in.x, in.dt, a_of_each_token, in.D.value_or(View()), 1,
                state, out});
}

void run_step(const StepCall& call, const Conv1dSpec& spec, const Conv1dSpec::Inputs& in,
              const MutableView& state, const MutableView& out) {
  const Check& check = call.check;
  const Dim channels{"channels", spec.channels};
  const std::initializer_list<DType> or_float32 = {spec.dtype, DType::kFloat32};
  check.rows("x", in.x, {spec.dtype}, {call.tokens(), channels});
  check.array("weight", in.weight, or_float32, {channels, {"width", spec.width}});
  if (in.bias) check.array("bias", *in.bias, or_float32, {channels});
  check.array("state", state, or_float32,
              {at_least("slots", call.num_blocks()), {"width - 1", spec.width - 1}, channels});
  check.rows("out", out, or_float32, {{"tokens", in.x.shape[0]}, channels});
  call.check_overlaps({{"state", state}, {"out", out}},
                      {{"x", in.x}, {"weight", in.weight}, {"bias", in.bias}});
  call.run(Convolve{call.step, in, state, out});
}

void run_once(const Check& check, const auto& spec, const NamedView& tokens, const auto& inputs,
              const MutableView& state, const Batch& batch, const MutableView& out) {
  call_once(check, layer_of(check, spec), batch, tokens,
            std::clamp<std::int64_t>(state.shape[0], 0, kMaxStateSlots),
            [&](const StepCall& call) { run_step(call, spec, inputs, state, out); });
}

}  // namespace

ScanLayer layer_of(const Check& check, const GatedDeltaSpec& spec) {
  validate_heads(check, {"v_heads", spec.v_heads}, {"k_heads", spec.k_heads});
  check.range("k_dim", spec.k_dim, 1, kMaxStateDim);
  check.range("v_dim", spec.v_dim, 1, kMaxStateDim);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
  return {/*delta=*/true, spec.v_heads, spec.k_heads,     spec.k_dim,
          spec.v_dim,     spec.dtype,   spec.normalize_qk};
}

ScanLayer layer_of(const Check& check, const Mamba2Spec& spec) {
  validate_heads(check, {"heads", spec.heads}, {"groups", spec.groups});
  check.range("head_dim", spec.head_dim, 1, kMaxStateDim);
  check.range("state_dim", spec.state_dim, 1, kMaxStateDim);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
  return {/*delta=*/false, spec.heads,    spec.groups,
          spec.state_dim,  spec.head_dim, spec.dtype};
}

Conv1dSpec layer_of(const Check& check, const Conv1dSpec& spec) {
  check.range("channels", spec.channels, 1, kMaxConvChannels);
  check.range("width", spec.width, 1, kMaxConvWidth);
  check.dtype("dtype", spec.dtype, kFloatDTypes);
  return spec;
}

template <class Spec>
// NOLINTNEXTLINE(readability-redundant-typename): Clang 14 needs it.
void RecurrentBinding<Spec>::run(const typename Spec::Inputs& inputs, const MutableView& state,
                                 const MutableView& out) const {
  run_step(StepCall("run", bound_), bound_.spec, inputs, state, out);
}

template <class Spec>
void RecurrentBinding<Spec>::check() const {
  StepCall("check", bound_).check_faults();
}

template class RecurrentBinding<GatedDeltaSpec>;
template class RecurrentBinding<Mamba2Spec>;
template class RecurrentBinding<Conv1dSpec>;

void gated_delta_rule(const GatedDeltaSpec::Inputs& inputs, const MutableView& state,
                      const Batch& batch, const MutableView& out, bool normalize_qk) {
  const View& q = inputs.q;
  const Check check("gated_delta_rule", q.device);
  check.array("q", q, kFloatDTypes, {{"tokens"}, {"k_heads"}, {"k_dim"}});
  check.array("v", inputs.v, kFloatDTypes, {{"tokens"}, {"v_heads"}, {"v_dim"}});
  const GatedDeltaSpec spec{q.shape[1],        inputs.v.shape[1], q.shape[2],
                            inputs.v.shape[2], q.dtype,           normalize_qk};
  run_once(check, spec, {"q", q}, inputs, state, batch, out);
}

void mamba2_scan(const Mamba2Spec::Inputs& inputs, const MutableView& state, const Batch& batch,
                 const MutableView& out) {
  const View& x = inputs.x;
  const Check check("mamba2_scan", x.device);
  check.array("x", x, kFloatDTypes, {{"tokens"}, {"heads"}, {"head_dim"}});
  check.array("B", inputs.B, kFloatDTypes, {{"tokens"}, {"groups"}, {"state_dim"}});
  const Mamba2Spec spec{x.shape[1], inputs.B.shape[1], x.shape[2], inputs.B.shape[2], x.dtype};
  run_once(check, spec, {"x", x}, inputs, state, batch, out);
}

void causal_conv1d(const Conv1dSpec::Inputs& inputs, const MutableView& state, const Batch& batch,
                   const MutableView& out, Activation activation) {
  const View& x = inputs.x;
  const Check check("causal_conv1d", x.device);
  check.array("x", x, kFloatDTypes, {{"tokens"}, {"channels"}});
  check.array("weight", inputs.weight, kFloatDTypes, {{"channels", x.shape[1]}, {"width"}});
  run_once(check, Conv1dSpec{x.shape[1], inputs.weight.shape[1], x.dtype, activation}, {"x", x},
           inputs, state, batch, out);
}

}  // namespace octavo
