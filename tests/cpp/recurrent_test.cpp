// The recurrent kernels against float64, at sizes that fill whole vectors and at ragged ones.

#include "octavo/recurrent.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "arrays.h"
#include "numbers.h"

namespace octavo::test {
namespace {

// Sequences of 4 tokens from slot 1, of 1 that is padding, and of 1 from zeros, then a spare row.
constexpr std::int32_t kQueryLens[] = {4, 1, 1};
constexpr std::int32_t kStateSlots[] = {1, -1, 0};
constexpr std::int32_t kHasState[] = {1, 1, 0};
constexpr std::int64_t kRows = 7;
constexpr std::int64_t kHeads = 2;

Batch batch() {
  return {.query_lens = {kQueryLens, DType::kInt32, {3}},
          .state_slots = View(kStateSlots, DType::kInt32, {3}),
          .has_state = View(kHasState, DType::kInt32, {3})};
}

// Values from -1 to 0 that every dtype holds exactly, as an array and as doubles.
struct Values {
  Values(DType dtype, std::initializer_list<std::int64_t> shape) {
    static std::minstd_rand random;
    std::int64_t count = 1;
    for (const std::int64_t size : shape) count *= size;
    memory.resize(count);
    for (std::int64_t i = 0; i < count; ++i) {
      put(memory.data(), dtype, i, exact.emplace_back(-static_cast<double>(random() % 64) / 64));
    }
    view = {memory.data(), dtype, shape};
  }

  double* row(std::int64_t index) { return exact.data() + (index * view.strides[0]); }

  void expect_exact() const {
    for (std::size_t i = 0; i < exact.size(); ++i) {
      ASSERT_NEAR(memory[i], exact[i], 2e-6 * (1 + std::abs(exact[i]))) << "element " << i;
    }
  }

  std::vector<float> memory;
  std::vector<double> exact;
  MutableView view;
};

// Takes the exact state and output through the batch with `step(token, state, out)`, and compares.
template <class Step>
void expect_steps(Values& state, Values& out, const Step& step) {
  std::fill(out.exact.begin(), out.exact.end(), 0);
  std::fill(state.row(0), state.row(1), 0);
  for (const int token : {0, 1, 2, 3, 5}) step(token, state.row(token < 4 ? 1 : 0), out.row(token));
  out.expect_exact();
  state.expect_exact();
}

const struct {
  DType dtype;
  std::int64_t rows;
  std::int64_t columns;
} kShapes[] = {{DType::kFloat32, 16, 32}, {DType::kBFloat16, 19, 35}, {DType::kFloat16, 8, 64}};

void expect_gated_delta_rule(bool channel_decay) {
  for (const auto& shape : kShapes) {
    const std::int64_t k_dim = shape.rows, v_dim = shape.columns;
    SCOPED_TRACE(k_dim);
    Values q(shape.dtype, {kRows, 1, k_dim}), k(shape.dtype, {kRows, 1, k_dim});
    Values v(shape.dtype, {kRows, kHeads, v_dim}), out(DType::kFloat32, {kRows, kHeads, v_dim});
    Values g = channel_decay ? Values(shape.dtype, {kRows, kHeads, k_dim})
                             : Values(DType::kFloat32, {kRows, kHeads});
    Values beta(shape.dtype, {kRows, kHeads});
    Values state(DType::kFloat32, {3, kHeads, k_dim, v_dim});
    gated_delta_rule({q.view, k.view, v.view, g.view, beta.view, 0.5F}, state.view, batch(),
                     out.view, /*normalize_qk=*/true);

    const auto normalize = [&](double* x) {
      const double norm = std::sqrt(std::inner_product(x, x + k_dim, x, 1e-6));
      for (int i = 0; i < k_dim; ++i) x[i] /= norm;
      return x;
    };
    expect_steps(state, out, [&](int t, double* states, double* o) {
      const double* query = normalize(q.row(t));
      const double* key = normalize(k.row(t));
      for (int c = 0; c < kHeads * v_dim; ++c) {
        const std::int64_t h = c / v_dim;
        double* s = states + (h * k_dim * v_dim) + (c % v_dim);
        const auto decay = [&](int i) {
          return std::exp(g.row(t)[channel_decay ? (h * k_dim) + i : h]);
        };
        double error = v.row(t)[c];
        for (int i = 0; i < k_dim; ++i) error -= key[i] * (s[i * v_dim] *= decay(i));
        for (int i = 0; i < k_dim; ++i) {
          o[c] += 0.5 * query[i] * (s[i * v_dim] += key[i] * beta.row(t)[h] * error);
        }
      }
    });
  }
}

TEST(Recurrent, GatedDeltaRule) { expect_gated_delta_rule(/*channel_decay=*/false); }
TEST(Recurrent, Kda) { expect_gated_delta_rule(/*channel_decay=*/true); }

TEST(Recurrent, Mamba2) {
  for (const auto& shape : kShapes) {
    const std::int64_t head_dim = shape.rows, state_dim = shape.columns;
    SCOPED_TRACE(head_dim);
    Values x(shape.dtype, {kRows, kHeads, head_dim}), dt(shape.dtype, {kRows, kHeads});
    Values a(DType::kFloat32, {kHeads}), d(shape.dtype, {kHeads});
    Values b(shape.dtype, {kRows, 1, state_dim}), c(shape.dtype, {kRows, 1, state_dim});
    Values state(DType::kFloat32, {3, kHeads, head_dim, state_dim});
    Values out(DType::kFloat32, {kRows, kHeads, head_dim});
    mamba2_scan({x.view, dt.view, a.view, b.view, c.view, d.view}, state.view, batch(), out.view);

    expect_steps(state, out, [&](int t, double* s, double* y) {
      for (int p = 0; p < kHeads * head_dim; ++p) {
        const std::int64_t h = p / head_dim;
        const double decay = std::exp(dt.row(t)[h] * a.exact[h]);
        y[p] = d.exact[h] * x.row(t)[p];
        for (int n = 0; n < state_dim; ++n, ++s) {
          *s = (decay * *s) + (dt.row(t)[h] * x.row(t)[p] * b.row(t)[n]);
          y[p] += *s * c.row(t)[n];
        }
      }
    });
  }
}

TEST(Recurrent, PlannedConvolution) {
  constexpr std::int64_t kWidth = 3;
  for (const auto& shape : kShapes) {
    const std::int64_t channels = shape.columns;
    SCOPED_TRACE(channels);
    Values x(shape.dtype, {kRows, channels}), out(DType::kFloat32, {kRows, channels});
    Values weight(shape.dtype, {channels, kWidth}), bias(DType::kFloat32, {channels});
    Values state(DType::kFloat32, {3, kWidth - 1, channels});
    const RecurrentPlan plan(Conv1dSpec{channels, kWidth, shape.dtype, Activation::kSilu},
                             {.num_slots = 3, .max_tokens = kRows, .max_seqs = 3});
    std::vector<std::byte> scratch(plan.scratch_bytes(), std::byte{0xff});
    plan.bind(scratch, batch()).run({x.view, weight.view, bias.view}, state.view, out.view);

    expect_steps(state, out, [&](int t, double* s, double* y) {
      for (int c = 0; c < channels; ++c) {
        const double window[] = {s[c], s[channels + c], x.row(t)[c]};
        const double sum =
            std::inner_product(window, window + kWidth, weight.row(c), bias.exact[c]);
        y[c] = sum / (1 + std::exp(-sum));
        s[c] = window[1];
        s[channels + c] = window[2];
      }
    });
  }
}

TEST(Recurrent, AConvolutionsStateMayHaveNegativeStrides) {
  const float x[] = {1, 2}, weight[] = {10, 1, 100, 1};
  float state[] = {3, 4}, out[2];
  const Integers one{1}, slot{0};
  causal_conv1d({{x, DType::kFloat32, {1, 2}}, {weight, DType::kFloat32, {2, 2}}},
                {state + 1, DType::kFloat32, {1, 1, 2}, {2, 2, -1}},
                {.query_lens = view_of(one), .state_slots = view_of(slot)},
                {out, DType::kFloat32, {1, 2}});
  EXPECT_EQ((std::array{out[0], out[1], state[0], state[1]}), (std::array{41.F, 302.F, 2.F, 1.F}));
}

// One layer over 8 rows of random inputs, and a pool of 6 random states.
template <class Spec>
class States : public testing::Test {
 protected:
  static constexpr std::int64_t kTokens = 8, kSlots = 6, kDim = 19;
  static constexpr bool kIsConv = std::is_same_v<Spec, Conv1dSpec>;

  // Binds a batch of the rows from `first` on, and like a graph runs the first binding of all.
  void step(const Batch& batch, std::int64_t first = 0) {
    const RecurrentBinding<Spec> binding = plan_.bind(scratch_, batch);
    if (!captured_) captured_ = binding;
    const auto rest = [&](const MutableView& view) {
      return rows_of(view, first, kTokens - first);
    };
    const View x = rest(x_.view), y = rest(y_.view), gate = rest(gates_.view);
    poison(out_.view);
    if constexpr (kIsConv) {
      captured_->run({only_head(rest(x_.view)), weight_.view}, state_.view,
                     only_head(rest(out_.view)));
    } else if constexpr (std::is_same_v<Spec, Mamba2Spec>) {
      captured_->run({x, gate, decay_.view, y, y}, state_.view, rest(out_.view));
    } else {
      captured_->run({y, y, x, gate, gate}, state_.view, rest(out_.view));
    }
  }

  void step(const Integers& lens, const Integers& slots, std::int64_t first = 0) {
    step({.query_lens = view_of(lens), .state_slots = view_of(slots)}, first);
  }

  void reset() { std::ranges::copy(start_, state_.memory.begin()); }
  void spoil_rows_from(std::int64_t first) {
    for (const Values* input : {&x_, &y_, &gates_})
      poison(rows_of(input->view, first, kTokens - first));
  }

  auto pool() { return bytes_of({state_.view}); }
  auto slot(std::int64_t index) { return bytes_of({rows_of(state_.view, index)}); }
  auto rows(std::int64_t first, std::int64_t count) {
    return bytes_of({rows_of(out_.view, first, count)});
  }

 private:
  static Spec spec() {
    if constexpr (kIsConv)
      return {kDim, 4, DType::kBFloat16};
    else
      return {1, 1, kDim, kDim, DType::kBFloat16};
  }

  RecurrentPlan<Spec> plan_{spec(), {.num_slots = kSlots, .max_tokens = kTokens, .max_seqs = 4}};
  std::vector<std::byte> scratch_{plan_.scratch_bytes()};
  std::optional<RecurrentBinding<Spec>> captured_;
  Values x_{DType::kBFloat16, {kTokens, 1, kDim}}, y_{DType::kBFloat16, {kTokens, 1, kDim}};
  Values gates_{DType::kFloat32, {kTokens, 1}}, decay_{DType::kFloat32, {1}},
      weight_{DType::kFloat32, {kDim, 4}};
  Values state_ = kIsConv ? Values(DType::kFloat32, {kSlots, 3, kDim})
                          : Values(DType::kFloat32, {kSlots, 1, kDim, kDim});
  const std::vector<float> start_ = state_.memory;
  Guarded out_{DType::kFloat32, {kTokens, 1, kDim}};
};

using Layers = testing::Types<GatedDeltaSpec, Mamba2Spec, Conv1dSpec>;
TYPED_TEST_SUITE(States, Layers);

TYPED_TEST(States, APaddingSequenceTouchesNoSlot) {
  for (const std::int64_t length : {4, 1}) {
    this->reset();
    const std::vector before = {this->slot(0), this->slot(1), this->slot(2), this->slot(5)};
    this->step({length}, {1});
    const auto pool = this->pool(), out = this->rows(0, 8);
    this->reset();
    this->spoil_rows_from(length);
    this->step({length, length}, {1, -1});
    EXPECT_EQ(this->pool(), pool);
    EXPECT_EQ(this->rows(0, 8), out);
    EXPECT_NE(this->slot(1), before[1]);
    EXPECT_EQ((std::vector{this->slot(0), before[1], this->slot(2), this->slot(5)}), before);
  }
}

TYPED_TEST(States, RejectedDraftsLeaveNoTrace) {
  const Integers drafts{4}, start{0}, saved{1, 2, 3, 4};
  for (std::int64_t kept = 1; kept <= 4; ++kept) {
    this->reset();
    for (std::int64_t token = 0; token < kept; ++token) this->step({1}, {0}, token);
    this->step({1}, {0}, 7);
    const auto state = this->slot(0), out = this->rows(7, 1);

    this->reset();
    this->step({.query_lens = view_of(drafts),
                .state_slots = view_of(start),
                .save_slots = view_of(saved)});
    this->step({1}, {kept}, 7);
    EXPECT_EQ(this->slot(kept), state) << kept;
    EXPECT_EQ(this->rows(7, 1), out) << kept;
  }
}

TYPED_TEST(States, AReplayIgnoresTheSequencesPastNumSeqs) {
  const Integers lens{1, 2, 3, 1}, slots{3, 0, 5, 1};
  this->step({1, 2}, {3, 0});
  const auto pool = this->pool(), out = this->rows(0, 8);
  this->step(lens, slots);
  this->reset();
  this->step({.query_lens = view_of(lens), .num_seqs = 2, .state_slots = view_of(slots)});
  EXPECT_EQ(this->pool(), pool);
  EXPECT_EQ(this->rows(0, 8), out);
  const auto stale = this->rows(3, 5);
  EXPECT_EQ(stale, std::vector<std::byte>(stale.size()));
}

}  // namespace
}  // namespace octavo::test
