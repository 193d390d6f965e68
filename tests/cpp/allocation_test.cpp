// bind, append and run allocate nothing.

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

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

TEST(Allocation, NoneInAStep) {
  const std::int64_t at_start = allocations;
  Scenario scenario({.seqs = {{1, 2000}, {40, 50}, {0, 0}, {3, 3}}});
  const std::int64_t before = allocations;
  ASSERT_GT(before, at_start);
  const Binding binding = scenario.run();
  EXPECT_EQ(allocations, before);
  EXPECT_TRUE(binding.describe().sequences[0].split);
}

TEST(Allocation, NoneInASparseStep) {
  Scenario scenario({.spec = {.q_heads = 4, .kv_heads = 1, .head_dim = 16, .block_size = 16},
                     .seqs = {{2, 1100}},
                     .latent = true,
                     .sparse = true});
  const std::int64_t before = allocations;
  scenario.run_latent();
  EXPECT_EQ(allocations, before);
}

}  // namespace
}  // namespace octavo::test
