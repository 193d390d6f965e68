#include "testing.h"

#include "cpu/formats.h"
#include "cpu/parallel.h"
#include "octavo/runtime.h"

namespace octavo::detail {
namespace {

// Several shares a thread, so that a slow thread holds a probe up no more than it does attention.
constexpr int kSharesPerThread = 16;

}  // namespace

void read_memory(std::span<const float> data, int streams) {
  const auto probe = cpu::kernel_set().read_probe;
  const int shares = num_threads() * kSharesPerThread;
  const std::int64_t count = std::ssize(data) / shares;
  cpu::parallel_for(shares, num_threads(), [&](std::int64_t share, int) {
    probe(data.data() + (share * count), count, streams);
  });
}

void multiply_registers(std::int64_t flops, bool bfloat16) {
  const auto probe = cpu::kernels_for(bfloat16 ? DType::kBFloat16 : DType::kFloat32).multiply_probe;
  const int shares = num_threads() * kSharesPerThread;
  cpu::parallel_for(shares, num_threads(), [&](std::int64_t, int) { probe(0.5F, flops / shares); });
}

}  // namespace octavo::detail
