// Faults planted in small kernels, each of which the emulator must show.

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>
#include <stdexcept>
#include <string>

#include "emulator/stream.h"
#include "launch.h"

namespace octavo::cuda::test {
namespace {

constexpr int kThreads = 2 * kLanes;
using Numbers = std::array<Floats, kThreads>;

template <auto kRun, int kBytes = sizeof(Numbers)>
struct Lambda {
  using Result = Numbers;
  static constexpr int kThreads = test::kThreads;
  static constexpr int kSharedBytes = kBytes;
  static void run(Numbers& numbers) {
    kRun(numbers, reinterpret_cast<Floats*>(ptx::shared_memory()), ptx::thread_index());
  }
};

// What a kernel `(numbers, shared, thread)` fails with, if anything.
template <auto kRun>
std::string error_of() {
  try {
    launch<Lambda<kRun>>();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

#define EXPECT_FAILURE(words, ...)                                                     \
  EXPECT_PRED_FORMAT2(                                                                 \
      testing::IsSubstring, words,                                                     \
      (error_of<[]([[maybe_unused]] Numbers& numbers, [[maybe_unused]] Floats* shared, \
                   [[maybe_unused]] int thread) { __VA_ARGS__; }>()))

// Passes numbers between warps by cp.async, and then between lanes. It needs each barrier and wait.
void relay(Numbers& numbers, Floats* shared, int thread) {
  numbers[thread].at[0] = static_cast<float>(thread);
  ptx::copy_async(shared + thread, &numbers[thread], true);
  ptx::commit_copies();
  ptx::commit_copies();
  ptx::wait_copies<1>();
  ptx::sync_block();
  const Floats others = shared[thread ^ kLanes];
  ptx::sync_block();
  shared[thread] = others;
  ptx::sync_warp();
  numbers[thread] = shared[thread ^ 1];
}

bool relays() {
  const Numbers numbers = launch<Lambda<relay>>();
  for (int thread = 0; thread < kThreads; ++thread) {
    if (numbers[thread].at[0] != static_cast<float>(thread ^ kLanes ^ 1)) return false;
  }
  return true;
}

TEST(Emulator, AMissingBarrierOrWaitShowsInEveryOrder) {
  for (int seed = 0; seed < 8; ++seed) {
    emulator::reset(seed);
    ASSERT_TRUE(relays());
    ASSERT_EQ(emulator::sites().size(), 4);
    for (const std::string& site : emulator::sites()) {
      emulator::drop(site);
      EXPECT_FALSE(relays()) << site;
    }
  }
  emulator::reset(0);
}

TEST(Emulator, MemoryIsNanUntilItIsWritten) {
  const Numbers got = launch<Lambda<[](Numbers& numbers, Floats* shared, int thread) {
    const Floats ones{{1, 1, 1, 1}};
    numbers[thread].at[0] = shared[thread].at[0];
    shared[thread] = ones;
    ptx::copy_async(shared + thread, numbers.data(), false);
    ptx::commit_copies();
    ptx::wait_copies<1>();
    numbers[thread].at[1] = shared[thread].at[0];
    ptx::wait_copies<0>();
    numbers[thread].at[2] = shared[thread].at[0];
  }>>(2);
  for (const auto& [at] : got) {
    EXPECT_TRUE(std::isnan(at[0])) << "shared memory, even after another block";
    EXPECT_TRUE(std::isnan(at[1])) << "a copy in flight";
    EXPECT_EQ(at[2], 0);
    EXPECT_TRUE(std::isnan(at[3])) << "device memory";
  }
}

TEST(Emulator, BlocksWarpsAndLanesRunInManyOrders) {
  static int last = 0;
  std::set<int> seen;
  for (int i = 0; i < 100; ++i) {
    launch<Lambda<[](Numbers&, Floats*, int thread) {
      last = (4 * ptx::block_index()) + (2 * warp_index()) + (thread % 2);
    }>>(2);
    seen.insert(last);
  }
  EXPECT_EQ(seen.size(), 8);
}

TEST(Emulator, BadAddressesAreErrors) {
  static Floats host;
  static std::uint32_t to[4];
  EXPECT_FAILURE("misaligned address at emulator_test.cpp", ptx::load_matrices(to, shared->at + 2));
  EXPECT_FAILURE("no multiple of 16", ptx::load<Floats>(numbers[0].at + 1));
  EXPECT_FAILURE("no multiple of 16", ptx::copy_async(shared, numbers[0].at + 2, true));
  EXPECT_FAILURE("byte 1024 of 1024 of shared", ptx::load_transposed(to, shared + thread + 1));
  EXPECT_FAILURE("of shared memory", ptx::copy_async(numbers.data(), numbers.data(), true));
  EXPECT_FAILURE("outside device memory", ptx::copy_async(shared + thread, &host, true));
  EXPECT_FAILURE("outside shared and device", ptx::store(numbers.data() + thread + 1, host));
  EXPECT_FAILURE("thread 63 of block 0", shared[thread + 1] = host);
  EXPECT_FAILURE("illegal address", ptx::store(shared + thread - 1, host));
}

TEST(Emulator, WritingUnderACopyInFlightIsAnError) {
  EXPECT_FAILURE("written meanwhile", ptx::copy_async(shared + thread, numbers.data(), false);
                 shared[thread].at[3] = 1);
  EXPECT_FAILURE("written meanwhile", ptx::copy_async(shared + thread, numbers.data(), false);
                 ptx::copy_async(shared + thread, numbers.data(), false); ptx::commit_copies();
                 ptx::wait_copies<0>());
}

TEST(Emulator, DivergenceAndDeadlockAreErrors) {
  EXPECT_FAILURE("diverges from its warp", if (thread != 5) ptx::ballot(true));
  EXPECT_FAILURE("deadlocks its block", if (thread < kLanes) ptx::sync_block());
  const std::string error = error_of<[](Numbers&, Floats*, int thread) {
    if (thread == 37) ptx::shuffle(1, 0);
    if (thread != 37) ptx::shuffle(2, 0);
  }>();
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "thread 37 ", error);
}

TEST(Emulator, TheHostCannotTouchDeviceMemory) {
  Queue queue(Context(Check("test", Device::cuda())));
  volatile std::byte* const memory = queue.allocate(1);
  EXPECT_DEATH(*memory = {}, "");
}

TEST(Emulator, LargeSharedMemoryNeedsTheAttribute) {
  using Large = Lambda<[](Numbers&, Floats*, int) {}, (48 << 10) + 16>;
  Memory<Large> arguments{};
  void* list[] = {&arguments};
  const Kernel kernel = kernel_for(arguments);
  const cudaLaunchConfig_t config{dim3(1), dim3(kThreads), Large::kSharedBytes,
                                  nullptr, nullptr,        0};
  EXPECT_EQ(cudaLaunchKernelExC(&config, kernel.entry, list), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 kHopperSharedBytes + 1),
            cudaErrorInvalidValue);
  EXPECT_NO_THROW(launch<Large>());
}

TEST(Emulator, ACaptureRunsOnlyWhenReplayedAndRefusesToWait) {
  static int threads_run = 0;
  using Counter = Lambda<[](Numbers&, Floats*, int) { ++threads_run; }>;
  emulator::begin_capture();
  EXPECT_THROW(launch<Counter>(), std::invalid_argument);
  EXPECT_NE(cudaStreamSynchronize(nullptr), cudaSuccess);
  const emulator::Graph graph = emulator::end_capture();
  for (int replays = 0; replays < 3; ++replays) {
    ASSERT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    EXPECT_EQ(threads_run, replays * kThreads);
    if (replays < 2) emulator::replay(graph);
  }
}

}  // namespace
}  // namespace octavo::cuda::test
