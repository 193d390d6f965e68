// Packs the rows of x, and shares the outputs out among the workers.

#include <algorithm>
#include <cstring>
#include <memory>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

/// A task has about this many multiply-adds, counting a weight's way from memory as kLoadCost more.
/// That takes some 100 microseconds, so a task's cold start is small and so is the last one's wait.
constexpr std::int64_t kTaskCost = 8 << 20;
constexpr std::int64_t kLoadCost = 4;
/// The least that is worth waking another thread for.
constexpr std::int64_t kGrainCost = 128 << 10;

const LinearKernel& kernel_of(const View& x, const View& weight) {
  const LinearForms& forms =
      linear_kernels().forms[static_cast<int>(weight.dtype)][x.dtype == DType::kFloat32 ? 1 : 0];
  return is_output_major(weight) ? forms.output_major : forms.input_major;
}

/// Up to kProductRows rows of x, as a kernel reads them.
class PackedRows {
 public:
  PackedRows(const View& x, const LinearKernel& kernel)
      : x_(x),
        kernel_(kernel),
        // An odd number of lines, so that a tile's rows fall in different sets of the cache.
        stride_((ceil_div<std::int64_t>(x.shape[1] * kernel.packed_bytes, 2 * kCacheLine) * 2 + 1) *
                kCacheLine),
        lines_(std::make_unique_for_overwrite<Line[]>(
            std::min<std::int64_t>(x.shape[0], kProductRows) * stride_ / kCacheLine)) {}

  void pack(const Workers& workers, std::int64_t first, std::int64_t rows) {
    const std::int64_t bytes = x_.shape[1] * kernel_.packed_bytes;
    workers.for_each_row(rows, stride_, [&](std::int64_t row) {
      std::byte* const to = data() + (row * stride_);
      if (bytes > 0)
        kernel_.pack(address(x_, first + row), reinterpret_cast<float*>(to),
                     static_cast<int>(x_.shape[1]));
      std::memset(to + bytes, 0, stride_ - bytes);
    });
  }

  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(lines_.get()); }
  [[nodiscard]] std::int64_t stride() const { return stride_; }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };

  const View& x_;
  const LinearKernel& kernel_;
  std::int64_t stride_;
  std::unique_ptr<Line[]> lines_;
};

std::int64_t steps_of(const Linear::Part& part) {
  return ceil_div<std::int64_t>(part.weight.shape[0], kOutputStep);
}

Product product_of(const PackedRows& x, const Linear::Part& part, std::int64_t row,
                   std::int64_t rows, std::int64_t output, std::int64_t end) {
  const auto& [weight, bias, out] = part;
  return {.x = x.data(),
          .x_stride = x.stride(),
          .weights = address(weight, output),
          .weight_stride = stride_bytes(weight, is_output_major(weight) ? 0 : 1),
          .bias = bias ? address(*bias, output) : nullptr,
          .out = address(out, row, output),
          .out_stride = stride_bytes(out, 0),
          .out_is_float = out.dtype == DType::kFloat32,
          .rows = static_cast<int>(rows),
          .inputs = static_cast<int>(weight.shape[1]),
          .outputs = static_cast<int>(std::min(end, weight.shape[0]) - output)};
}

}  // namespace

void run(const Context& context, const Linear& linear) {
  const Workers workers(context);
  const LinearKernel& kernel = kernel_of(linear.x, linear.parts[0].weight);
  // The parts' outputs are numbered one after another, in steps.
  std::int64_t steps = 0;
  for (const Linear::Part& part : linear.parts) steps += steps_of(part);
  if (steps == 0) return;
  PackedRows x(linear.x, kernel);
  const std::int64_t all_rows = linear.x.shape[0];
  const std::int64_t blocks = ceil_div<std::int64_t>(all_rows, kProductRows);
  for (std::int64_t block = 0; block < blocks; ++block) {
    const std::int64_t row = all_rows * block / blocks;
    const std::int64_t rows = (all_rows * (block + 1) / blocks) - row;
    x.pack(workers, row, rows);
    const std::int64_t cost = steps * kOutputStep * linear.x.shape[1] * (rows + kLoadCost);
    const std::int64_t tasks =
        std::min({round_up<std::int64_t>((cost / kTaskCost) + 1, workers.count),
                  (cost / kGrainCost) + 1, steps});
    workers.for_each(tasks, [&](std::int64_t task, int) {
      std::int64_t begin = steps * task / tasks;
      std::int64_t end = steps * (task + 1) / tasks;
      for (const Linear::Part& part : linear.parts) {
        if (begin < std::min(end, steps_of(part)))
          kernel.multiply(product_of(x, part, row, rows, begin * kOutputStep, end * kOutputStep));
        begin = std::max<std::int64_t>(begin - steps_of(part), 0);
        end -= steps_of(part);
      }
    });
  }
}

}  // namespace octavo::cpu
