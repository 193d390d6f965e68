// bind, append and run allocate nothing.

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "backends/cpu/workers.h"
#include "scenario.h"

namespace {
std::atomic<std::int64_t> allocations{0};
}  // namespace

// NOLINTBEGIN(*-no-malloc)
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(*-no-malloc)

namespace octavo::test {
namespace {

// OpenMP itself may allocate when it first starts threads.
struct Allocation : testing::Test {
  Allocation() {
    cpu::Workers(Context(Check("test")), 2).for_each(2, [](std::int64_t /*task*/, int /*thread*/) {
    });
  }
};

TEST_F(Allocation, NoneInAStep) {
  const std::int64_t at_start = allocations;
  Scenario scenario({.seqs = {{1, 6000}, {40, 50}, {0, 0}, {3, 3}}});
  const std::int64_t before = allocations;
  ASSERT_GT(before, at_start);
  scenario.run();
  EXPECT_EQ(allocations, before);
  EXPECT_TRUE(scenario.describe().sequences[0].split);
}

TEST_F(Allocation, NoneInASparseStep) {
  Scenario scenario(
      {.spec = {.q_heads = 4, .kv_heads = 1, .head_dim = 16, .block_size = 16, .topk = 1100},
       .seqs = {{2, 1100}},
       .latent = true});
  const std::int64_t before = allocations;
  scenario.run();
  EXPECT_EQ(allocations, before);
}

TEST_F(Allocation, NoneWithExtraKeys) {
  const Guarded q(DType::kFloat32, {1, 2, 8}), out(DType::kFloat32, {1, 2, 8});
  const Guarded keys(DType::kFloat32, {1, 9, 8});
  const OneQuery step(9);
  const MlaPlan plan(
      {.heads = 2, .head_dim = 8, .v_dim = 8, .block_size = 9, .window = 3, .compress_ratio = 2},
      step.limits);
  std::vector<std::byte> scratch(plan.scratch_bytes());
  const std::int64_t before = allocations;
  plan.bind(scratch, step.batch)
      .run(q.view, keys.view, out.view,
           {.scale = 1, .extra = ExtraKeys{keys.view, step.batch.block_table}});
  EXPECT_EQ(allocations, before);
}

TEST_F(Allocation, NoneInARecurrentStep) {
  const Guarded rows(DType::kFloat32, {3, 1, 8}), gates(DType::kFloat32, {3, 1});
  const Guarded state(DType::kFloat32, {1, 1, 8, 8}), out(DType::kFloat32, {3, 1, 8});
  const RecurrentPlan plan(GatedDeltaSpec{1, 1, 8, 8},
                           {.num_slots = 1, .max_tokens = 3, .max_seqs = 1});
  std::vector<std::byte> scratch(plan.scratch_bytes());
  const std::int64_t length = 3, slot = 0;
  const Batch batch{.query_lens = {&length, DType::kInt64, {1}},
                    .state_slots = View(&slot, DType::kInt64, {1})};
  const std::int64_t before = allocations;
  plan.bind(scratch, batch)
      .run({rows.view, rows.view, rows.view, gates.view, gates.view}, state.view, out.view);
  EXPECT_EQ(allocations, before);
}

TEST_F(Allocation, NoneInTheIndexer) {
  const Guarded q(DType::kFloat32, {1, 2, 8}), weights(DType::kFloat32, {1, 2});
  const Guarded keys(DType::kFloat32, {1, 9, 8}), out(DType::kInt32, {1, 4});
  const OneQuery step(9);
  const IndexerPlan plan({.heads = 2, .head_dim = 8, .block_size = 9, .topk = 4}, step.limits);
  std::vector<std::byte> scratch(plan.scratch_bytes());
  const std::int64_t before = allocations;
  plan.bind(scratch, step.batch).run(q.view, weights.view, keys.view, out.view);
  EXPECT_EQ(allocations, before);
}

}  // namespace
}  // namespace octavo::test
