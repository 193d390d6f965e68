// Simulates real schedules on more workers than a test machine has.

#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "backends/cpu/dispatch.h"
#include "scheduled_step.h"

namespace octavo::test {
namespace {

struct Machine {
  Device device;
  int workers;
  double per_microsecond;  ///< Of the policy's costs, for one worker.
};

struct Times {
  double even_share;  ///< Of the work of the uncut step, so that cuts and the merge count as loss.
  double slowest;
};

Times simulate(const AttentionLayer& spec, const std::vector<Request>& requests, Machine machine) {
  const double work = ScheduledStep(spec, requests, 1, machine.device).finish_time();
  const ScheduledStep step(spec, requests, machine.workers, machine.device);
  return {work / machine.workers / machine.per_microsecond,
          step.finish_time() / machine.per_microsecond};
}

std::vector<std::vector<Request>> sweep() {
  std::vector<std::vector<Request>> steps;
  for (const std::int32_t keys : {2048, 8192, 8193, 32000, 32768, 65536, 131072}) {
    for (const std::int32_t queries : {1, 2, 5, 64, 256, 257, 2048})
      steps.push_back({{queries, keys}});
    steps.emplace_back(8, Request{1, keys});
    steps.emplace_back(33, Request{5, keys / 4});
    steps.emplace_back(64, Request{1, keys + 100, keys});
    steps.emplace_back(31, Request{1, 300}).push_back({1, keys});
    steps.emplace_back(20, Request{1, keys / 2}).push_back({512, keys});
  }
  return steps;
}

TEST(ManyWorkers, AreAllKeptBusy) {
  const MlaSpec mla{.heads = 128, .block_size = 256, .dtype = DType::kBFloat16};
  MlaSpec few_heads = mla;
  few_heads.heads = 16;
  const auto attention = [](std::int64_t q_heads, std::int64_t kv_heads) {
    return AttentionSpec{q_heads, kv_heads, 128, {}, 256, DType::kBFloat16};
  };
  const AttentionLayer layers[] = {attention(32, 8), attention(8, 1), attention(32, 32), mla,
                                   few_heads};
  // As measured with vectors of 8 lanes, and twice that with 16.
  const double rate = cpu::kernels_for(DType::kFloat32).lanes == 16 ? 84e3 : 42e3;
  for (const Machine machine : {Machine{Device(), 16, rate},
                                {Device(), 64, rate},
                                {Device(), 128, rate},
                                {Device::cuda(), 264, 650e3}}) {
    std::vector<double> ratios;
    for (const AttentionLayer& layer : layers) {
      for (const std::vector<Request>& requests : sweep()) {
        const auto [even_share, slowest] = simulate(layer, requests, machine);
        if (even_share < 100) continue;
        ratios.push_back(slowest / even_share);
        EXPECT_LT(ratios.back(), 2)
            << "a cliff: " << machine.workers << " workers, " << layer.q_heads << " heads, "
            << requests.size() << " requests, the last " << requests.back().queries << " over "
            << requests.back().keys;
      }
    }
    std::ranges::sort(ratios);
    const auto within = std::ranges::upper_bound(ratios, 1.25) - ratios.begin();
    std::cout << machine.workers << " workers: " << within << " of " << ratios.size()
              << " steps within 1.25, median " << ratios[ratios.size() / 2] << ", worst "
              << ratios.back() << "\n";
    EXPECT_GT(within, std::ssize(ratios) * 85 / 100);
    EXPECT_LT(ratios[ratios.size() / 2], 1.1);
  }
}

}  // namespace
}  // namespace octavo::test
