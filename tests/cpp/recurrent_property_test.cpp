// The first two promises, on random steps of the gated delta rule, KDA, Mamba2 and the convolution.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <vector>

#include "arrays.h"
#include "base/access.h"
#include "numbers.h"
#include "octavo/recurrent.h"
#include "property.h"

namespace octavo::test {
namespace {

using Shape = std::initializer_list<std::int64_t>;

// An array of NaN, and as doubles those of its rows that have been drawn.
struct Values : Guarded {
  Values(DType dtype, Shape shape)
      : Guarded(dtype, shape), exact(view.shape[0] * view.strides[0]) {}

  // Multiples of `unit` from `low` to `high` times it, which every dtype holds exactly.
  void draw(Random& random, std::int64_t index, int low, int high, double unit) {
    for (std::int64_t i = index * view.strides[0]; i < (index + 1) * view.strides[0]; ++i)
      put(view.data, view.dtype, i, exact[i] = random.number(low, high) * unit);
  }
  double* row(std::int64_t index) { return exact.data() + (index * view.strides[0]); }

  // Within a few roundings of sums whose terms are below 1.
  [[nodiscard]] testing::AssertionResult has_row(std::int64_t index, const double* want) const {
    for (std::int64_t i = 0; i < view.strides[0]; ++i) {
      const double got = get(address(view, index), view.dtype, i);
      if (!(std::abs(got - want[i]) <= 2e-6 * (1 + std::abs(want[i]))))
        return testing::AssertionFailure() << "element " << i << " is off by " << got - want[i];
    }
    return testing::AssertionSuccess();
  }

  std::vector<double> exact;
};

// A random layer, its inputs for `tokens` rows, and its definition in float64.
class Layer {
 public:
  enum Kind { kDelta, kKda, kMamba2, kConvolution };

  Layer(Random& random, Kind kind, std::int64_t tokens) : kind_(kind), dtype_(random.dtype()) {
    const auto dim = [&] {
      return random.one_in(3) ? random.pick({16, 32, 64, tokens < 12 ? 128 : 16})
                              : random.number(1, tokens < 12 ? 70 : 35);
    };
    groups_ = random.pick({1, 1, 2});
    heads_ = groups_ * random.pick({1, 1, 2, 3});
    k_dim_ = kind == kConvolution ? random.pick({2, 3, 4, 4, 9}) : dim();
    v_dim_ = dim() * (kind == kConvolution ? heads_ : 1);
    has_option_ = random.one_in(2);
    const DType gates = random.one_in(2) ? dtype_ : DType::kFloat32;
    if (kind == kConvolution) {
      add(dtype_, {tokens, v_dim_}, -64, 64);
      add(gates, {v_dim_, k_dim_}, -32, 32);
      add(gates, {v_dim_}, -64, 64);
    } else {
      // Keys no longer than 1 keep the recurrence stable.
      const int shift = (static_cast<int>(std::bit_width(k_dim_ - 1ULL)) + 1) / 2;
      add(dtype_, {tokens, groups_, k_dim_}, -64, 64, shift);
      add(dtype_, {tokens, groups_, k_dim_}, -64, 64, shift);
      add(dtype_, {tokens, heads_, v_dim_}, -64, 64);
      add(gates, {tokens, heads_}, 0, 64);
      if (kind == kDelta) add(gates, {tokens, heads_}, -64, 0);
      if (kind == kKda) add(gates, {tokens, heads_, k_dim_}, -64, 0);
      if (kind == kMamba2) add(gates, {heads_}, -64, -8);
      if (kind == kMamba2) add(gates, {heads_}, -64, 64);
    }
    per_token_ = kind == kConvolution ? 1 : kind == kMamba2 ? 4 : 5;
    for (std::size_t i = per_token_; i < inputs_.size(); ++i) {
      for (std::int64_t row = 0; row < inputs_[i].view.shape[0]; ++row)
        inputs_[i].draw(random, row);
    }
  }

  void draw_token(Random& random, std::int64_t token) {
    for (std::size_t i = 0; i < per_token_; ++i) inputs_[i].draw(random, token);
  }

  [[nodiscard]] Values states(std::int64_t slots) const {
    if (kind_ == kConvolution) return {DType::kFloat32, {slots, k_dim_ - 1, v_dim_}};
    if (kind_ == kMamba2) return {DType::kFloat32, {slots, heads_, v_dim_, k_dim_}};
    return {DType::kFloat32, {slots, heads_, k_dim_, v_dim_}};
  }
  [[nodiscard]] Values outputs(std::int64_t tokens) const {
    if (kind_ == kConvolution) return {DType::kFloat32, {tokens, v_dim_}};
    return {DType::kFloat32, {tokens, heads_, v_dim_}};
  }

  // On as many rows of the inputs as `out` has, from `first` on.
  void run(const Batch& batch, std::int64_t first, const MutableView& state,
           const MutableView& out) const {
    const auto in = [&](std::size_t i) -> View {
      return i < per_token_ ? rows_of(inputs_[i].view, first, out.shape[0]) : inputs_[i].view;
    };
    if (kind_ == kConvolution) {
      causal_conv1d({in(0), in(1), in(2)}, state, batch, out,
                    has_option_ ? Activation::kSilu : Activation::kNone);
    } else if (kind_ == kMamba2) {
      mamba2_scan({in(kValue), in(kRate), in(kDecay), in(kKey), in(kQuery),
                   has_option_ ? std::optional(in(kSkip)) : std::nullopt},
                  state, batch, out);
    } else {
      gated_delta_rule({in(kQuery), in(kKey), in(kValue), in(kDecay), in(kRate), 0.5F}, state,
                       batch, out, /*normalize_qk=*/has_option_);
    }
  }

  // Takes a state through one token, and adds the token's result to `out`.
  void step(std::int64_t token, double* state, double* out) {
    if (kind_ == kConvolution) return convolve(token, state, out);
    for (std::int64_t head = 0; head < heads_; ++head) {
      const auto step_head = kind_ == kMamba2 ? &Layer::step_mamba2 : &Layer::step_delta;
      (this->*step_head)(token, head, state + (head * k_dim_ * v_dim_), out + (head * v_dim_));
    }
  }

 private:
  // A scan's inputs. Mamba2 calls them C, B, x, dt, A and D, and the delta rule's rate is beta.
  enum { kQuery, kKey, kValue, kRate, kDecay, kSkip };

  struct Input : Values {
    Input(DType dtype, Shape shape, int least, int most, int shift)
        : Values(dtype, shape), low(least), high(most), unit(std::exp2(-6 - shift)) {}
    void draw(Random& random, std::int64_t index) { Values::draw(random, index, low, high, unit); }
    int low, high;
    double unit;
  };

  void add(DType dtype, Shape shape, int low, int high, int shift = 0) {
    inputs_.emplace_back(dtype, shape, low, high, shift);
  }

  std::vector<double> of_group(int input, std::int64_t token, std::int64_t head) {
    const double* first = inputs_[input].row(token) + (head / (heads_ / groups_) * k_dim_);
    std::vector<double> row(first, first + k_dim_);
    if (kind_ == kMamba2 || !has_option_) return row;
    const double norm = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 1e-6));
    for (double& x : row) x /= norm;
    return row;
  }

  void step_delta(std::int64_t token, std::int64_t head, double* state, double* out) {
    const std::vector q = of_group(kQuery, token, head), k = of_group(kKey, token, head);
    const double* value = inputs_[kValue].row(token) + (head * v_dim_);
    std::vector<double> error(value, value + v_dim_);
    for (std::int64_t i = 0; i < k_dim_; ++i) {
      const double decay =
          std::exp(inputs_[kDecay].row(token)[kind_ == kKda ? (head * k_dim_) + i : head]);
      for (std::int64_t c = 0; c < v_dim_; ++c)
        error[c] -= k[i] * (state[(i * v_dim_) + c] *= decay);
    }
    const double beta = inputs_[kRate].row(token)[head];
    for (std::int64_t i = 0; i < k_dim_; ++i) {
      for (std::int64_t c = 0; c < v_dim_; ++c)
        out[c] += 0.5 * q[i] * (state[(i * v_dim_) + c] += k[i] * beta * error[c]);
    }
  }

  void step_mamba2(std::int64_t token, std::int64_t head, double* state, double* out) {
    const std::vector c = of_group(kQuery, token, head), b = of_group(kKey, token, head);
    const double dt = inputs_[kRate].row(token)[head];
    const double decay = std::exp(dt * inputs_[kDecay].exact[head]);
    for (std::int64_t p = 0; p < v_dim_; ++p) {
      const double x = inputs_[kValue].row(token)[(head * v_dim_) + p];
      double sum = has_option_ ? inputs_[kSkip].exact[head] * x : 0;
      for (std::int64_t n = 0; n < k_dim_; ++n, ++state)
        sum += c[n] * (*state = (decay * *state) + (dt * x * b[n]));
      out[p] += sum;
    }
  }

  void convolve(std::int64_t token, double* state, double* out) {
    for (std::int64_t c = 0; c < v_dim_; ++c) {
      double sum = inputs_[2].exact[c], newer = inputs_[0].row(token)[c];
      for (std::int64_t i = k_dim_ - 1; i >= 0; --i) {
        sum += inputs_[1].row(c)[i] * newer;
        if (i > 0) std::swap(newer, state[((i - 1) * v_dim_) + c]);
      }
      out[c] += has_option_ ? sum / (1 + std::exp(-sum)) : sum;
    }
  }

  Kind kind_;
  DType dtype_;
  std::int64_t groups_, heads_;
  std::int64_t k_dim_, v_dim_;  // For the convolution, its width and its channels.
  bool has_option_;             // normalize_qk, D or SiLU.
  std::deque<Input> inputs_;
  std::size_t per_token_;  // The inputs after these are parameters.
};

// A random step. Sequence i starts from slot i, and every slot that none reads is NaN.
struct Case {
  explicit Case(Random& random)
      : lens(draw_lens(random)),
        tokens(std::reduce(lens.begin(), lens.end())),
        kind(static_cast<Layer::Kind>(random.number(0, 3))),
        layer(random, kind, tokens + kSpare),
        state(layer.states(kSlots)),
        out(layer.outputs(tokens + kSpare)) {
    const bool has_saves = random.one_in(3);
    std::int64_t free_slot = std::ssize(lens);
    for (std::int64_t seq = 0, token = 0; const std::int64_t len : lens) {
      const bool is_live = seq == 0 || !random.one_in(4);
      slots.push_back(is_live ? seq : -random.magnitude(9));
      has_state.push_back(random.one_in(4) ? 0 : 1);
      if (is_live && len > 0 && has_state[seq] != 0) state.draw(random, seq, -64, 64, 0x1p-6);
      for (std::int64_t query = 0; query < len; ++query, ++token) {
        if (is_live) layer.draw_token(random, token);
        const bool is_saved = free_slot < kSlots - 1 && random.one_in(len > 5 ? 8 : 2);
        if (has_saves) saves.push_back(is_saved ? free_slot++ : -1);
      }
      ++seq;
    }
  }

  static Integers draw_lens(Random& random) {
    Integers lens{random.number(1, random.pick({1, 4, 9, 40, 80}))};
    for (int others = random.number(0, 3); others > 0; --others)
      lens.push_back(random.pick({0, 1, 1, 2, 5}));
    return lens;
  }

  static constexpr std::int64_t kSpare = 2, kSlots = 8;

  Integers lens, slots, has_state, saves;
  std::int64_t tokens;
  Layer::Kind kind;
  Layer layer;
  Values state, out;
};

// `before` is the pool's bytes before the step.
void expect_definition(Case& step, const std::vector<std::byte>& before) {
  std::vector<bool> is_written(Case::kSlots);
  for (std::int64_t seq = 0, token = 0; seq < std::ssize(step.lens); ++seq) {
    for (std::int64_t query = 0; query < step.lens[seq]; ++query, ++token) {
      if (step.slots[seq] < 0) continue;
      step.layer.step(token, step.state.row(seq), step.out.row(token));
      const std::int64_t slot =
          step.saves.empty() ? (query + 1 == step.lens[seq] ? seq : -1) : step.saves[token];
      if (slot < 0) continue;
      ASSERT_TRUE(step.state.has_row(slot, step.state.row(seq))) << "in slot " << slot;
      is_written[slot] = true;
    }
  }
  for (std::int64_t token = 0; token < step.tokens + Case::kSpare; ++token)
    ASSERT_TRUE(step.out.has_row(token, step.out.row(token))) << "in row " << token;
  const std::int64_t bytes = stride_bytes(step.state.view, 0);
  for (std::int64_t slot = 0; slot < Case::kSlots; ++slot) {
    ASSERT_TRUE(is_written[slot] ||
                std::memcmp(address(step.state.view, slot), &before[slot * bytes], bytes) == 0)
        << "slot " << slot << " was written";
  }
}

// Serves the first sequence again: alone, on one thread, and cut into other steps.
void expect_same_bits(Random& random, const Case& step, const std::vector<std::byte>& before) {
  const Values state = step.layer.states(1), out = step.layer.outputs(step.lens[0]);
  std::copy_n(before.begin(), state.bytes().size(), state.bytes().begin());
  const Threads threads(random, 1);
  const Integers slot{0};
  for (std::int64_t first = 0; first < step.lens[0];) {
    const Integers len{random.one_in(3) ? 1 : random.number(1, step.lens[0] - first)};
    step.layer.run({.query_lens = view_of(len),
                    .state_slots = view_of(slot),
                    .has_state = first > 0 || step.has_state[0] != 0},
                   first, state.view, rows_of(out.view, first, len[0]));
    first += len[0];
    const std::int64_t saved =
        step.saves.empty() ? (first == step.lens[0] ? 0 : -1) : step.saves[first - 1];
    ASSERT_TRUE(saved < 0 || bytes_of({state.view}) == bytes_of({rows_of(step.state.view, saved)}))
        << "the state after " << first << " tokens";
  }
  ASSERT_TRUE(bytes_of({out.view}) == bytes_of({rows_of(step.out.view, 0, step.lens[0])}));
}

TEST(Property, ARecurrentStateIgnoresPaddingAndItsSteps) {
  for_each_seed(100, [](Random& random) {
    Case step(random);
    const std::vector<std::byte> before = bytes_of({step.state.view});
    Batch batch{.query_lens = view_of(step.lens),
                .state_slots = view_of(step.slots),
                .has_state = view_of(step.has_state)};
    if (!step.saves.empty()) batch.save_slots = view_of(step.saves);
    {
      const Threads threads(random, random.pick({1, 2, 3, 16}));
      step.layer.run(batch, 0, step.state.view, step.out.view);
    }
    expect_definition(step, before);
    expect_same_bits(random, step, before);
    tally("of the delta rule", step.kind == Layer::kDelta);
    tally("of KDA", step.kind == Layer::kKda);
    tally("of Mamba2", step.kind == Layer::kMamba2);
    tally("of the convolution", step.kind == Layer::kConvolution);
  });
}

}  // namespace
}  // namespace octavo::test
