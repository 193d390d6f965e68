// The operations that take one row at a time.

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

/// Calls `body(kernels, row, channels)` for each row of x, whose last size is its channels.
void for_each_row(const Context& context, const View& x, const auto& body) {
  const RowKernels& kernels = rowwise_kernels().by_dtype[static_cast<int>(x.dtype)];
  const std::int64_t channels = x.shape[x.rank - 1];
  if (channels == 0) return;
  const std::int64_t heads = x.rank == 3 ? x.shape[1] : 1;
  Workers(context).for_each_row(
      x.shape[0], heads * channels * dtype_size(x.dtype),
      [&](std::int64_t row) { body(kernels, row, static_cast<int>(channels)); });
}

}  // namespace

void run(const Context& context, const RmsNorm& norm) {
  const std::byte* weight = norm.weight ? address(*norm.weight, 0) : nullptr;
  for_each_row(context, norm.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    for (std::int64_t head = 0; head < norm.x.shape[1]; ++head) {
      kernels.rms_norm(address(norm.x, row, head), weight, norm.eps, norm.kind,
                       address(norm.out, row, head), channels);
    }
  });
}

void run(const Context& context, const Activate& activate) {
  for_each_row(context, activate.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    kernels.activate(address(activate.x, row), activate.function,
                     activate.times ? address(*activate.times, row) : nullptr,
                     address(activate.out, row), channels);
  });
}

void run(const Context& context, const LogSoftmax& softmax) {
  for_each_row(context, softmax.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    kernels.log_softmax(address(softmax.x, row), &float_at(softmax.out, row), channels);
  });
}

}  // namespace octavo::cpu
