// Packs the rows of x, and shares the outputs out among the workers.

#include <algorithm>
#include <cstring>
#include <memory>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "base/access.h"
#include "base/scratch.h"

namespace octavo::cpu {
namespace {

// Costs are in multiply-adds. A weight's way from memory counts as kLoadCost of them.
constexpr std::int64_t kLoadCost = 4;
/// The least that is worth waking another thread for.
constexpr std::int64_t kGrainCost = 128 << 10;
/// Workers get several tasks each only if those stay this large, as a task starts with cold
/// weights.
constexpr std::int64_t kTaskCost = 8 << 20;
constexpr std::int64_t kTaskSteps = 16;

/// The tasks of some rows: each is one range of the outputs for one group of the rows.
struct Grid {
  Grid(std::int64_t rows, std::int64_t inputs, std::int64_t steps, std::int64_t workers) {
    const std::int64_t cost = steps * kOutputStep * inputs * (rows + kLoadCost);
    const std::int64_t each = std::min(cost / kTaskCost, steps / kTaskSteps) / workers;
    const std::int64_t tasks =
        std::min(workers * std::max<std::int64_t>(each, 1), (cost / kGrainCost) + 1);
    ranges = std::min(tasks, steps);
    groups = std::min(tasks / ranges, rows);
  }

  std::int64_t ranges;
  std::int64_t groups;
};

/// The `index`-th of `count` even shares of `total`.
struct Share {
  Share(std::int64_t total, std::int64_t index, std::int64_t count)
      : begin(total * index / count), end(total * (index + 1) / count) {}

  [[nodiscard]] std::int64_t size() const { return end - begin; }

  std::int64_t begin;
  std::int64_t end;
};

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
        bytes_(x.shape[1] * kernel.packed_bytes),
        // An odd number of lines, so that a tile's rows fall in different sets of the cache.
        stride_(round_up<std::int64_t>(bytes_, 2 * kCacheLine) + kCacheLine),
        memory_(std::make_unique_for_overwrite<std::byte[]>(
            (std::min<std::int64_t>(x.shape[0], kProductRows) * stride_) + Carver::kAlignment)),
        data_(Carver(memory_.get()).take<std::byte>(0)) {}

  void pack(const Workers& workers, Share rows) {
    first_ = rows.begin;
    workers.for_each_row(rows.size(), stride_, [&](std::int64_t i) {
      std::byte* const to = at(first_ + i);
      if (bytes_ > 0) {
        kernel_.pack(address(x_, first_ + i), reinterpret_cast<float*>(to),
                     static_cast<int>(x_.shape[1]));
      }
      std::memset(to + bytes_, 0, stride_ - bytes_);
    });
  }

  /// Multiplies some of the rows that were packed last by the outputs from `first` up to `end`.
  void multiply(std::int64_t row, std::int64_t rows, const Linear::Part& part, std::int64_t first,
                std::int64_t end) const {
    const auto& [weight, bias, out] = part;
    const std::int64_t stride = stride_bytes(weight, is_output_major(weight) ? 0 : 1);
    // Without inputs the weight is empty, and its address may be null.
    kernel_.multiply({.x = at(row),
                      .x_stride = stride_,
                      .weights = address(weight, bytes_ > 0 ? first : 0),
                      .weight_stride = bytes_ > 0 ? stride : 0,
                      .bias = bias ? address(*bias, first) : nullptr,
                      .out = address(out, row, first),
                      .out_stride = stride_bytes(out, 0),
                      .out_is_float = out.dtype == DType::kFloat32,
                      .rows = static_cast<int>(rows),
                      .inputs = static_cast<int>(weight.shape[1]),
                      .outputs = static_cast<int>(end - first)});
  }

 private:
  [[nodiscard]] std::byte* at(std::int64_t row) const { return data_ + ((row - first_) * stride_); }

  const View& x_;
  const LinearKernel& kernel_;
  std::int64_t bytes_;
  std::int64_t stride_;
  std::unique_ptr<std::byte[]> memory_;
  std::byte* data_;
  std::int64_t first_ = 0;
};

std::int64_t steps_of(const Linear::Part& part) {
  return ceil_div<std::int64_t>(part.weight.shape[0], kOutputStep);
}

}  // namespace

void run(const Context& context, const Linear& linear) {
  // The parts' outputs are numbered one after another, in steps.
  std::int64_t steps = 0;
  for (const Linear::Part& part : linear.parts) steps += steps_of(part);
  if (steps == 0) return;
  const Workers workers(context);
  PackedRows x(linear.x, kernel_of(linear.x, linear.parts[0].weight));
  const std::int64_t blocks = ceil_div(linear.x.shape[0], kProductRows);
  for (std::int64_t block = 0; block < blocks; ++block) {
    const Share rows(linear.x.shape[0], block, blocks);
    x.pack(workers, rows);
    const Grid grid(rows.size(), linear.x.shape[1], steps, workers.count);
    workers.for_each(grid.ranges * grid.groups, [&](std::int64_t task, int) {
      const Share range(steps, task / grid.groups, grid.ranges);
      const Share group(rows.size(), task % grid.groups, grid.groups);
      std::int64_t before = 0;
      for (const Linear::Part& part : linear.parts) {
        const std::int64_t first = std::max<std::int64_t>(range.begin - before, 0) * kOutputStep;
        const std::int64_t end = std::min((range.end - before) * kOutputStep, part.weight.shape[0]);
        if (first < end) x.multiply(rows.begin + group.begin, group.size(), part, first, end);
        before += steps_of(part);
      }
    });
  }
}

}  // namespace octavo::cpu
