// What tests/python/test_c_api.py cannot see: allocations, and exceptions that would reach C.

#include "octavo/c_api.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <vector>

namespace {
std::atomic<std::int64_t> allocations{0};
std::atomic<bool> out_of_memory{false};
}  // namespace

// NOLINTBEGIN(*-no-malloc)
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = out_of_memory ? nullptr : std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(*-no-malloc)

namespace {

template <class Struct>
Struct zeroed() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

octavo_array array(void* data, std::int64_t dtype, std::initializer_list<std::int64_t> shape) {
  octavo_array view{data, dtype, std::ssize(shape), {}, 0, {}, {}};
  std::copy(shape.begin(), shape.end(), view.shape);
  return view;
}

// One query, whose value is 3, after 4095 keys whose values are 0.
struct CApi : testing::Test {
  static constexpr std::int64_t kKeys = 4096, kDim = 64;

  CApi() {
    spec.q_heads = spec.kv_heads = limits.max_tokens = limits.max_seqs = limits.num_blocks = 1;
    spec.head_dim = kDim;
    spec.block_size = limits.max_kv_len = kKeys;
    spec.dtype = OCTAVO_FLOAT32;
    context.threads = 2;
    EXPECT_EQ(octavo_plan_attention(&spec, &limits, &context, &plan), OCTAVO_OK);
    auto info = zeroed<octavo_plan_info>();
    EXPECT_EQ(octavo_plan_get_info(plan, &info), OCTAVO_OK);
    scratch.resize(info.scratch_bytes);
  }
  ~CApi() override { octavo_plan_destroy(plan); }

  octavo_status step() {
    std::int64_t metadata[] = {1, kKeys, 0};
    auto batch = zeroed<octavo_batch>();
    batch.query_lens = array(&metadata[0], OCTAVO_INT64, {1});
    batch.kv_lens = array(&metadata[1], OCTAVO_INT64, {1});
    batch.block_table = array(&metadata[2], OCTAVO_INT64, {1, 1});
    auto append = zeroed<octavo_append_args>();
    auto run = zeroed<octavo_attention_args>();
    append.k = run.q = array(zeros.data(), OCTAVO_FLOAT32, {1, 1, kDim});
    append.v = array(threes.data(), OCTAVO_FLOAT32, {1, 1, kDim});
    append.k_cache = run.k_cache = array(keys.data(), OCTAVO_FLOAT32, {1, kKeys, 1, kDim});
    append.v_cache = run.v_cache = array(values.data(), OCTAVO_FLOAT32, {1, kKeys, 1, kDim});
    run.out = array(out.data(), OCTAVO_FLOAT32, {1, 1, kDim});
    octavo_status status = octavo_bind(plan, scratch.data(), std::ssize(scratch), &batch, &context);
    if (status == OCTAVO_OK) status = octavo_append(plan, &append, &context);
    return status == OCTAVO_OK ? octavo_run_attention(plan, &run, &context) : status;
  }

  octavo_attention_spec spec = zeroed<octavo_attention_spec>();
  octavo_limits limits = zeroed<octavo_limits>();
  octavo_context context = zeroed<octavo_context>();
  octavo_plan* plan = nullptr;
  std::vector<std::byte> scratch;
  std::vector<float> zeros = std::vector<float>(kDim), threes = std::vector<float>(kDim, 3);
  std::vector<float> keys = std::vector<float>(kKeys * kDim), values = keys, out = zeros;
};

TEST_F(CApi, AStepAllocatesNothing) {
  ASSERT_EQ(step(), OCTAVO_OK);  // OpenMP itself may allocate when it first starts threads.
  const std::int64_t before = allocations;
  EXPECT_EQ(step(), OCTAVO_OK);
  EXPECT_EQ(allocations, before);
  EXPECT_EQ(out.back(), 3.0F / kKeys);
}

TEST_F(CApi, ALackOfMemoryIsAStatus) {
  octavo_plan* other = plan;
  out_of_memory = true;
  const octavo_status status = octavo_plan_attention(&spec, &limits, nullptr, &other);
  out_of_memory = false;
  EXPECT_EQ(status, OCTAVO_OUT_OF_MEMORY);
  EXPECT_STREQ(octavo_last_error(), "octavo_plan_attention: out of memory");
  EXPECT_EQ(other, nullptr);
}

TEST_F(CApi, AnExecutorsExceptionIsAStatus) {
  context.executor = [](void*, std::int64_t, void (*)(void*, std::int64_t), void*) {
    throw std::runtime_error("no threads");
  };
  EXPECT_EQ(step(), OCTAVO_RUNTIME_ERROR);
  context.executor = nullptr;
  EXPECT_EQ(step(), OCTAVO_OK);
}

}  // namespace
