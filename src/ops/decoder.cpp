#include "ops/decoder.h"

#include <algorithm>
#include <functional>

#include "base/access.h"
#include "base/scratch.h"
#include "octavo/limits.h"
#include "ops/dense.h"
#include "schedule/backend.h"

namespace octavo::detail {
namespace {

/// The widths of the activations that the layers pass round.
struct Widths {
  std::int64_t hidden = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t mlp = 0;
};

class Validator {
 public:
  Validator(const Check& check, const View& x) : check_(check), x_(x) {}

  void norm(Name name, const std::optional<Norm>& norm, std::int64_t channels) const {
    if (norm) validate_norm(check_, {name, norm->weight}, norm->eps, x_.dtype, channels);
  }

  void projection(Name name, const Projection& projection, std::int64_t inputs,
                  Dim outputs = at_most("out", kMaxFeatures)) const {
    const Check check = check_.unaligned();
    check.rows(name, projection.weight, {x_.dtype}, {outputs, {"in", inputs}});
    if (projection.bias)
      check.rows(name, *projection.bias, {x_.dtype}, {{"out", projection.outputs()}});
  }

  /// Widens `widths` to hold the layer.
  void layer(std::int64_t i, const DecoderLayer& layer, const LayerStep& step,
             Widths& widths) const {
    const Dim tokens{"tokens", x_.shape[0]};
    const Dim hidden{"out", widths.hidden};
    check_.rows({"cos", i}, step.cos, {x_.dtype}, {tokens, at_most("head_dim", kMaxHeadDim)});
    const std::int64_t head_dim = step.cos.shape[1];
    check_.rows({"sin", i}, step.sin, {x_.dtype}, {tokens, {"head_dim", head_dim}});

    norm({"attention_in", i}, layer.attention_in, hidden.size);
    projection({"q", i}, layer.q, hidden.size);
    const std::int64_t queries = layer.q.outputs();
    projection({"k", i}, layer.k, hidden.size);
    const std::int64_t keys = layer.k.outputs();
    projection({"v", i}, layer.v, hidden.size, {"out", keys});
    if (head_dim == 0 || head_dim % 2 != 0 || queries % head_dim != 0 || keys % head_dim != 0) {
      check_.fail(Name("cos", i), " has ", head_dim, " channels, but must have an even number that",
                  " divides the layer's ", queries, " channels of queries and ", keys, " of keys");
    }
    norm({"q_norm", i}, layer.q_norm, head_dim);
    norm({"k_norm", i}, layer.k_norm, head_dim);
    projection({"o", i}, layer.o, queries, hidden);
    norm({"attention_out", i}, layer.attention_out, hidden.size);

    norm({"mlp_in", i}, layer.mlp_in, hidden.size);
    projection({"gate", i}, layer.gate, hidden.size);
    const std::int64_t mlp = layer.gate.outputs();
    projection({"up", i}, layer.up, hidden.size, {"out", mlp});
    projection({"down", i}, layer.down, mlp, hidden);
    norm({"mlp_out", i}, layer.mlp_out, hidden.size);
    widths = {hidden.size, std::max(widths.queries, queries), std::max(widths.keys, keys),
              std::max(widths.mlp, mlp)};
  }

 private:
  const Check& check_;
  const View& x_;
};

Widths validate(const Check& check, const Decoder& decoder, std::span<const LayerStep> steps,
                const View& x, const View& kept, const View& logits) {
  check.rows("x", x, kFloatDTypes,
             {at_most("tokens", kMaxTokens), at_most("hidden", kMaxFeatures)});
  check.integers("kept", kept, {at_most("rows", x.shape[0])});
  for (std::int64_t row = 0; row < kept.shape[0]; ++row)
    check.range({"kept", row}, integer_at(kept, row), 0, x.shape[0] - 1);
  if (steps.size() != decoder.layers.size() || steps.empty()) {
    check.fail("the step has ", steps.size(), " layers, but must have the model's ",
               decoder.layers.size(), ", and at least one");
  }
  const Validator validator(check, x);
  Widths widths{.hidden = x.shape[1]};
  for (std::int64_t i = 0; i < std::ssize(steps); ++i)
    validator.layer(i, decoder.layers[i], steps[i], widths);
  validator.norm("norm", decoder.norm, widths.hidden);
  validator.projection("head", decoder.head, widths.hidden);
  check.rows("logits", logits, {x.dtype},
             {{"rows", kept.shape[0]}, {"vocabulary", decoder.head.outputs()}});
  check.output("logits", logits, {{"x", x}, {"kept", kept}});
  return widths;
}

/// One step's activations, and the operations on them.
class Forward {
 public:
  /// With null `memory`, it only counts bytes().
  Forward(const Check& check, const Decoder& decoder, const View& x, const Widths& widths,
          std::byte* memory)
      : context_(check), decoder_(decoder), dtype_(x.dtype), rows_(x.shape[0]), carver_(memory) {
    const auto take = [&](std::int64_t width) {
      return carver_.take<std::byte>(rows_ * width * dtype_size(dtype_));
    };
    residual_ = take(widths.hidden);
    branch_ = take(widths.hidden);
    q_or_gate_ = take(std::max(widths.queries, widths.mlp));
    attended_or_up_ = take(std::max(widths.queries, widths.mlp));
    k_ = take(widths.keys);
    v_ = take(widths.keys);
  }

  [[nodiscard]] std::size_t bytes() const { return carver_.bytes(); }

  void run(std::span<const LayerStep> steps, const View& x, const View& kept,
           const MutableView& logits) {
    hidden_ = x.shape[1];
    run(CopyRows{x, std::nullopt, rows(residual_, hidden_)});
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const DecoderLayer& layer = decoder_.layers[i];
      const bool is_last = i + 1 == steps.size();
      append(layer, steps[i]);
      if (is_last && kept.shape[0] == 0) return;
      attend(layer, steps[i]);
      // Once the last keys are stored and read, only the kept rows matter.
      if (is_last) keep(kept, layer.q.outputs());
      add_branch(layer.o, rows(attended_or_up_, layer.q.outputs()), layer.attention_out);
      feed_forward(layer);
    }
    project(normalized(decoder_.norm), {part(decoder_.head, logits)});
  }

 private:
  void run(const Operation& operation) const { backend_.run(context_, operation); }

  [[nodiscard]] MutableView rows(std::byte* memory, std::int64_t width) const {
    return {memory, dtype_, {rows_, width}};
  }
  [[nodiscard]] MutableView heads(std::byte* memory, const Projection& from,
                                  const LayerStep& step) const {
    const std::int64_t head_dim = step.cos.shape[1];
    return {memory, dtype_, {rows_, from.outputs() / head_dim, head_dim}};
  }

  static Linear::Part part(const Projection& projection, const MutableView& out) {
    return {projection.weight, projection.bias, out};
  }
  [[nodiscard]] Linear::Part part(const Projection& projection, std::byte* memory) const {
    return part(projection, rows(memory, projection.outputs()));
  }
  void project(const View& x, std::initializer_list<Linear::Part> parts) const {
    run(Linear{x, parts});
  }

  void normalize(const Norm& norm, const View& x, const MutableView& out) const {
    run(RmsNorm{x, norm.weight, norm.eps, decoder_.norm_kind, out});
  }
  /// The residual's norm, which starts a branch.
  [[nodiscard]] View normalized(const Norm& norm) const {
    const MutableView branch = rows(branch_, hidden_);
    normalize(norm, with_head_axis(rows(residual_, hidden_)), with_head_axis(branch));
    return branch;
  }
  /// Ends a branch.
  void add_branch(const Projection& projection, const View& x,
                  const std::optional<Norm>& norm) const {
    const MutableView branch = rows(branch_, hidden_);
    project(x, {part(projection, branch)});
    if (norm) normalize(*norm, with_head_axis(branch), with_head_axis(branch));
    run(AddRows{branch, rows(residual_, hidden_)});
  }

  void append(const DecoderLayer& layer, const LayerStep& step) const {
    project(normalized(layer.attention_in),
            {part(layer.q, q_or_gate_), part(layer.k, k_), part(layer.v, v_)});
    const auto rotate = [&](const MutableView& x, const std::optional<Norm>& norm) {
      if (norm) normalize(*norm, x, x);
      run(Rotate{x, step.cos, step.sin});
    };
    const MutableView k = heads(k_, layer.k, step);
    rotate(heads(q_or_gate_, layer.q, step), layer.q_norm);
    rotate(k, layer.k_norm);
    step.binding->append(k, heads(v_, layer.v, step), step.k_cache, step.v_cache);
  }

  void attend(const DecoderLayer& layer, const LayerStep& step) const {
    step.binding->run(heads(q_or_gate_, layer.q, step), step.k_cache, step.v_cache,
                      heads(attended_or_up_, layer.q, step), {.scale = layer.scale});
  }

  void feed_forward(const DecoderLayer& layer) const {
    const Linear::Part gate = part(layer.gate, q_or_gate_);
    const Linear::Part up = part(layer.up, attended_or_up_);
    project(normalized(layer.mlp_in), {gate, up});
    run(Activate{gate.out, layer.activation, up.out, gate.out});
    add_branch(layer.down, gate.out, layer.mlp_out);
  }

  /// Drops all other rows of the residual and of attention's result.
  void keep(const View& kept, std::int64_t queries) {
    const View residual = rows(residual_, hidden_);
    const View attended = rows(attended_or_up_, queries);
    rows_ = kept.shape[0];
    std::swap(residual_, branch_);
    std::swap(attended_or_up_, q_or_gate_);
    run(CopyRows{residual, kept, rows(residual_, hidden_)});
    run(CopyRows{attended, kept, rows(attended_or_up_, queries)});
  }

  const Context context_;
  const Backend& backend_ = backend_of(context_.check);
  const Decoder& decoder_;
  const DType dtype_;
  std::int64_t rows_;
  std::int64_t hidden_ = 0;
  Carver carver_;
  std::byte* residual_;
  std::byte* branch_;
  std::byte* q_or_gate_;
  std::byte* attended_or_up_;
  std::byte* k_;
  std::byte* v_;
};

}  // namespace

void run_decoder(const Decoder& decoder, std::span<const LayerStep> steps, const View& x,
                 const View& kept, const MutableView& logits) {
  const Check check("decoder");  // On the CPU.
  const Widths widths = validate(check, decoder, steps, x, kept, logits);
  const auto use = [&](std::byte* memory) {
    Forward(check, decoder, x, widths, memory).run(steps, x, kept, logits);
  };
  backend_of(check).lend(Context(check), Forward(check, decoder, x, widths, nullptr).bytes(),
                         std::cref(use));
}

}  // namespace octavo::detail
