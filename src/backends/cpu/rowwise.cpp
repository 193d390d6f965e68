// The operations that take one row at a time.

#include <algorithm>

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
  for_each_row(context, norm.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    for (std::int64_t head = 0; head < norm.x.shape[1]; ++head) {
      kernels.rms_norm(address(norm.x, row, head), address(norm.weight, 0), norm.eps, norm.kind,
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

void run(const Context& context, const Rotate& rotate) {
  for_each_row(context, rotate.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    for (std::int64_t head = 0; head < rotate.x.shape[1]; ++head) {
      kernels.rotate(address(rotate.x, row, head), address(rotate.cos, row),
                     address(rotate.sin, row), channels);
    }
  });
}

void run(const Context& context, const AddRows& add) {
  for_each_row(context, add.to, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    kernels.add(address(add.from, row), address(add.to, row), channels);
  });
}

void run(const Context& context, const CopyRows& copy) {
  for_each_row(context, copy.to,
               [&](const RowKernels& /*kernels*/, std::int64_t row, int channels) {
                 std::copy_n(address(copy.from, copy.rows ? integer_at(*copy.rows, row) : row),
                             channels * dtype_size(copy.to.dtype), address(copy.to, row));
               });
}

void run(const Context& context, const LogSoftmax& softmax) {
  for_each_row(context, softmax.x, [&](const RowKernels& kernels, std::int64_t row, int channels) {
    kernels.log_softmax(address(softmax.x, row), &float_at(softmax.out, row), channels);
  });
}

}  // namespace octavo::cpu
