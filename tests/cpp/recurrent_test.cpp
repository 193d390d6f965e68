// The recurrent kernels against float64, at sizes that fill whole vectors and at ragged ones.

#include "octavo/recurrent.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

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

TEST(Recurrent, GatedDeltaRule) {
  for (const auto& shape : kShapes) {
    const std::int64_t k_dim = shape.rows, v_dim = shape.columns;
    SCOPED_TRACE(k_dim);
    Values q(shape.dtype, {kRows, 1, k_dim}), k(shape.dtype, {kRows, 1, k_dim});
    Values v(shape.dtype, {kRows, kHeads, v_dim}), out(DType::kFloat32, {kRows, kHeads, v_dim});
    Values g(DType::kFloat32, {kRows, kHeads}), beta(shape.dtype, {kRows, kHeads});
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
        const double decay = std::exp(g.row(t)[h]);
        double error = v.row(t)[c];
        for (int i = 0; i < k_dim; ++i) error -= key[i] * (s[i * v_dim] *= decay);
        for (int i = 0; i < k_dim; ++i) {
          o[c] += 0.5 * query[i] * (s[i * v_dim] += key[i] * beta.row(t)[h] * error);
        }
      }
    });
  }
}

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

}  // namespace
}  // namespace octavo::test
