#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "octavo/block_pool.h"
#include "octavo/buckets.h"

namespace octavo {
namespace {

using Integers = std::vector<std::int64_t>;
using Ids = std::vector<std::int32_t>;

TEST(BlockPool, AHybridResumesFromASnapshotInsideAStep) {
  BlockPool pool(CacheLayout(4, 2, 1), {.prefix_cache = true, .state_slots = 3});
  const Integers prompt{7, 8, 9};
  EXPECT_EQ(pool.admit(0, prompt), 0);
  ASSERT_TRUE(pool.reserve(0, 3));
  EXPECT_EQ(pool.state_step(Integers{0}, Integers{3}).save_slots, (Ids{-1, 1, 0}));
  pool.commit(0, prompt);

  EXPECT_EQ(pool.admit(1, prompt), 2);
  ASSERT_TRUE(pool.reserve(1, 1));
  const StateStep step = pool.state_step(Integers{1}, Integers{1});
  EXPECT_EQ(step.state_slots, Ids{1});
  EXPECT_EQ(step.save_slots, Ids{2});
  EXPECT_EQ(pool.table(Integers{0, 1}).pages, (Ids{0, 1, 2, 3, 0, 1, 4, 5}));
}

TEST(BlockPool, AForkSharesFullBlocksAndCopiesTheTailAndTheState) {
  BlockPool pool(CacheLayout(3, 4, 2), {.state_slots = 3});
  const Integers prompt{1, 2, 3, 4, 5};
  EXPECT_EQ(pool.admit(0, prompt), 0);
  ASSERT_TRUE(pool.reserve(0, 5));
  pool.state_step(Integers{0}, Integers{5});
  pool.commit(0, prompt);

  const ForkCopies copies = pool.fork(0, 1).value_or(ForkCopies{});
  ASSERT_EQ(copies.pages.size(), 1U);
  ASSERT_EQ(copies.states.size(), 1U);
  EXPECT_EQ((Ids{copies.pages[0].from, copies.pages[0].to}), (Ids{2, 4}));
  EXPECT_EQ((Ids{copies.states[0].from, copies.states[0].to}), (Ids{0, 1}));
  EXPECT_EQ(pool.table(Integers{0, 1}).pages, (Ids{0, 1, 2, 3, 0, 1, 4, 5}));
  EXPECT_FALSE(pool.fork(0, 2).has_value());
}

// The width of long double differs between architectures.
TEST(Buckets, ExactPowersAreNotRoundedUp) {
  EXPECT_EQ(Buckets::exponential(128, 128, 4096, 6).sizes(),
            (Integers{128, 256, 512, 1024, 2048, 4096}));
  EXPECT_EQ(Buckets::exponential(3, 1, 729, 6).sizes(), (Integers{3, 9, 27, 81, 243, 729}));
}

}  // namespace
}  // namespace octavo
