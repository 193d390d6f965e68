// Which slots of their pool the recurrent layers read and write.

#include "octavo/recurrent.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include "arrays.h"
#include "numbers.h"

namespace octavo::test {
namespace {

// Values from -1 to 0 that every dtype holds exactly.
struct Values {
  Values(DType dtype, std::initializer_list<std::int64_t> shape) : view(nullptr, dtype, shape) {
    static std::minstd_rand random;
    memory.resize(view.shape[0] * view.strides[0]);
    view.data = memory.data();
    for (std::int64_t i = 0; i < std::ssize(memory); ++i)
      put(view.data, dtype, i, -static_cast<double>(random() % 64) / 64);
  }

  std::vector<float> memory;
  MutableView view;
};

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
