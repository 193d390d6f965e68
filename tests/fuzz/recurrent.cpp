// The recurrent layers.

#include "octavo/recurrent.h"

#include <algorithm>

#include "c_api.h"
#include "operations.h"

namespace octavo::fuzz {
namespace {

std::int64_t draw_dim(Source& source) { return source.size({1, 3, 8, 19, 32, 70}); }

struct Step : Queries {
  Step(Source& from, DType own) : Queries(from), source(from), dtype(own) {
    const auto new_slot = [&](auto...) { return source.one_in(4) ? -1 : slots++; };
    batch.state_slots = per_seq(source, new_slot);
    batch.has_state = flags(source);
    batch.save_slots = source.maybe([&] { return source.integers(per_token(new_slot)); });
    batch.parents = source.maybe([&] {
      return source.integers(per_token([](auto, std::int64_t query) { return query - 1; }));
    });
    slots = source.twist(slots);
  }

  MutableView data(Shape shape) { return source.array(dtype, shape); }
  MutableView data_or_floats(Shape shape) {
    return source.array(source.pick<DType>({dtype, DType::kFloat32}), shape);
  }

  // Takes the step through C, the one-call function or a plan.
  template <class Spec, class Once>
  // NOLINTNEXTLINE(readability-redundant-typename): Clang 14 needs it.
  bool run(const Spec& spec, const typename Spec::Inputs& inputs, const MutableView& state,
           const MutableView& out, const Once& once) {
    if (in_c) {
      const Limits limits{slots, source.twist(tokens), source.twist(std::ssize(lens))};
      CStep(source, spec, limits, batch).run(inputs, state, out);
    } else if (source.one_in(4)) {
      once(inputs, state, batch, out);
    } else {
      const RecurrentPlan plan(spec, {.num_slots = slots,
                                      .max_tokens = source.twist(tokens),
                                      .max_seqs = source.twist(std::ssize(lens)),
                                      .max_threads = source.size({1, 2, 3})});
      const std::span<std::byte> scratch = source.scratch(plan.scratch_bytes());
      const RecurrentBinding binding = plan.bind(scratch, batch);
      source.tamper(scratch);
      binding.run(inputs, state, out);
    }
    for (std::int64_t i = 0; i < std::min(batch.num_seqs.value_or(kMaxSeqs), kMaxSeqs); ++i) {
      if (entry(batch.query_lens, i) > 0 && entry(batch.state_slots.value_or(View()), i) >= 0)
        return true;
    }
    return false;
  }

  Source& source;
  DType dtype;
  std::int64_t slots = 0;
};

}  // namespace

bool gated_delta(Source& source) {
  const std::int64_t groups = source.number(1, 2);
  const GatedDeltaSpec spec{source.twist(groups), source.size({groups, 3 * groups}),
                            draw_dim(source),     draw_dim(source),
                            source.dtype(),       source.one_in(2)};
  Step step(source, spec.dtype);
  const Shape keys{step.rows, spec.k_heads, spec.k_dim},
      values{step.rows, spec.v_heads, spec.v_dim};
  const Shape gates{step.rows, spec.v_heads};
  const Shape channels{step.rows, spec.v_heads, spec.k_dim};
  const GatedDeltaSpec::Inputs inputs{step.data(keys),
                                      step.data(keys),
                                      step.data(values),
                                      step.data_or_floats(source.one_in(2) ? channels : gates),
                                      step.data_or_floats(gates),
                                      source.twist(0.5F)};
  const MutableView state =
      source.array(DType::kFloat32, {step.slots, spec.v_heads, spec.k_dim, spec.v_dim});
  return step.run(spec, inputs, state, step.data_or_floats(values),
                  [&](const auto&... all) { gated_delta_rule(all..., spec.normalize_qk); });
}

bool mamba2(Source& source) {
  const std::int64_t groups = source.number(1, 2);
  const Mamba2Spec spec{source.size({groups, 3 * groups}), source.twist(groups), draw_dim(source),
                        draw_dim(source), source.dtype()};
  Step step(source, spec.dtype);
  const Shape x{step.rows, spec.heads, spec.head_dim}, b{step.rows, spec.groups, spec.state_dim};
  const auto per_head = [&] { return step.data_or_floats({spec.heads}); };
  const Mamba2Spec::Inputs inputs{step.data(x), step.data_or_floats({step.rows, spec.heads}),
                                  per_head(),   step.data(b),
                                  step.data(b), source.maybe(per_head)};
  const MutableView state =
      source.array(DType::kFloat32, {step.slots, spec.heads, spec.head_dim, spec.state_dim});
  return step.run(spec, inputs, state, step.data_or_floats(x), mamba2_scan);
}

bool convolution(Source& source) {
  const Conv1dSpec spec{
      source.size({1, 19, 64, 300, 1100}), source.size({1, 2, 4, 9, kMaxConvWidth}), source.dtype(),
      source.twist(source.pick<Activation>({Activation::kNone, Activation::kSilu}))};
  Step step(source, spec.dtype);
  const Shape x{step.rows, spec.channels};
  const Conv1dSpec::Inputs inputs{
      step.data(x), step.data_or_floats({spec.channels, spec.width}),
      source.maybe([&] { return step.data_or_floats({spec.channels}); })};
  const MutableView state =
      step.data_or_floats({step.slots, std::max<std::int64_t>(spec.width, 0) - 1, spec.channels});
  return step.run(spec, inputs, state, step.data_or_floats(x),
                  [&](const auto&... all) { causal_conv1d(all..., spec.activation); });
}

}  // namespace octavo::fuzz
