// The one driver of the layers whose state is a matrix for each head.
//
// It widens a block of tokens at a time. A block ends where a state is saved, and the kernel writes
// that straight to its slot; other states go to the workspace. A state whose sizes do not suit the
// kernel stays in the workspace, padded with zeros, and is copied in and out.

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/formats.h"
#include "cpu/recurrent/operations.h"
#include "cpu/recurrent/tasks.h"
#include "cpu/workspace.h"

namespace octavo::cpu {
namespace {

using recurrent::Job;
using recurrent::kNoSlot;
using recurrent::Step;
using recurrent::Task;

constexpr int kBlockTokens = 32;
constexpr int kLineFloats = kCacheLine / sizeof(float);

// A head's sizes, and the layout of a workspace: a state, a row of zeros, and the tokens' vectors.
struct Shape {
  Shape(const ScanKernel& scan, std::int64_t state_rows, std::int64_t state_columns)
      : kernel(scan),
        rows(static_cast<int>(state_rows)),
        columns(static_cast<int>(state_columns)),
        padded_rows(round_up(rows, scan.row_step)),
        padded_columns(round_up(columns, scan.column_step)),
        stride(padded_stride(padded_columns)),
        vector(round_up(std::max(padded_rows, padded_columns), kLineFloats)) {}

  [[nodiscard]] bool ragged() const { return rows != padded_rows || columns != padded_columns; }

  // An odd number of lines, like the stride.
  [[nodiscard]] int token_floats() const { return (4 * vector) + kLineFloats; }

  [[nodiscard]] recurrent::Parts parts(std::int64_t heads) const {
    const std::size_t floats = ((padded_rows + 1) * stride) + (kBlockTokens * token_floats());
    return {.count = heads, .elements = rows * columns, .workspace_bytes = floats * sizeof(float)};
  }

  ScanKernel kernel;
  int rows;
  int columns;
  int padded_rows;
  int padded_columns;
  int stride;
  int vector;  // Room for a query, a key, a value or an output.
};

Shape shape_of(const GatedDeltaSpec& spec) {
  return {recurrent_kernels().gated_delta, spec.k_dim, spec.v_dim};
}

Shape shape_of(const Mamba2Spec& spec) {
  return {recurrent_kernels().mamba2, spec.head_dim, spec.state_dim};
}

// An input, read as floats. Each of its heads serves `group` heads of the state.
class Input {
 public:
  explicit Input(const View& view, std::int64_t group = 1)
      : view_(view), group_(group), widen_(kernels_for(view.dtype).widen) {}

  [[nodiscard]] float at(std::int64_t i, std::int64_t j = 0) const {
    if (view_.dtype == DType::kFloat32) return float_at(view_, i, j);
    float value = 0;
    widen_(address(view_, i, j), &value, 1);
    return value;
  }

  void read(std::int64_t token, std::int64_t head, float* to) const {
    widen_(address(view_, token, head / group_), to, static_cast<int>(view_.shape[2]));
  }

  void prefetch(std::int64_t token, std::int64_t head) const {
    prefetch_row(address(view_, token, head / group_), view_.dtype,
                 view_.rank == 3 ? view_.shape[2] : 1);
  }

 private:
  View view_;
  std::int64_t group_;
  decltype(Kernels::widen) widen_;
};

struct Scan {
  Shape shape;
  const MutableView& state;
  const MutableView& out;
  const Step& step;
  const Input& query;
  const Input& key;
  const Input& value;
  const Input& gate;  // Only to prefetch.
};

class Scanner : Scan {
 public:
  Scanner(const Scan& scan, float* workspace)
      : Scan(scan),
        own_{.at = workspace, .stride = shape.stride},
        zeros_{.at = workspace + (shape.padded_rows * shape.stride), .stride = 0} {
    float* next = std::fill_n(zeros_.at, shape.stride, 0.0F);
    for (ScanToken& token : tokens_) {
      token.query = next;
      token.key = token.query + shape.vector;
      token.value = token.key + shape.vector;
      token.out = token.value + shape.vector;
      next += shape.token_floats();
    }
  }

  // `finish(t, head, token)` completes the step's token t, once its vectors have been read.
  template <class Finish>
  void run(const Job& job, const Job& next, const Finish& finish) {
    const auto [head, request] = job;
    Matrix from = start(request.start_slot, head);
    for (std::int32_t first = request.first_token; first < request.end_token;) {
      // All but a block's last token step in place, which only the workspace allows.
      const std::int32_t end = from.at == own_.at ? block_end(first, request.end_token) : first + 1;
      for (std::int32_t t = first; t < end; ++t) finish(t, head, read(t, head, tokens_[t - first]));
      const std::int32_t slot = step.save_slot(end - 1);
      const Matrix to = home(slot, head);
      const Matrix ahead = end < request.end_token ? home(step.save_slot(end), head)
                                                   : home(next.request.start_slot, next.part);
      shape.kernel.run({.start = from,
                        .end = to,
                        .ahead = reinterpret_cast<std::uintptr_t>(ahead.at),
                        .rows = shape.padded_rows,
                        .columns = shape.padded_columns,
                        .tokens = tokens_.data(),
                        .count = end - first});
      for (std::int32_t t = first; t < end; ++t) {
        store_(tokens_[t - first].out, 1, address(out, t, head), static_cast<int>(out.shape[2]));
      }
      if (slot != kNoSlot && shape.ragged()) copy(own_, in_pool(slot, head));
      from = to;
      first = end;
    }
  }

 private:
  [[nodiscard]] Matrix in_pool(std::int32_t slot, std::int64_t head) const {
    return {.at = &float_at(state, slot, head), .stride = state.strides[2]};
  }

  // Where the kernel finds or leaves the state of a slot.
  [[nodiscard]] Matrix home(std::int32_t slot, std::int64_t head) const {
    return slot == kNoSlot || shape.ragged() ? own_ : in_pool(slot, head);
  }

  void copy(Matrix from, Matrix to) const {
    for (int i = 0; i < shape.rows; ++i) {
      std::copy_n(from.at + (i * from.stride), shape.columns, to.at + (i * to.stride));
    }
  }

  [[nodiscard]] Matrix start(std::int32_t slot, std::int64_t head) const {
    if (slot == kNoSlot) return zeros_;
    if (shape.ragged()) {
      std::fill(own_.at, zeros_.at, 0.0F);
      copy(in_pool(slot, head), own_);
    }
    return home(slot, head);
  }

  [[nodiscard]] std::int32_t block_end(std::int32_t first, std::int32_t last_end) const {
    const std::int32_t most = std::min(first + kBlockTokens, last_end);
    std::int32_t end = first + 1;
    while (end < most && step.save_slot(end - 1) == kNoSlot) ++end;
    return end;
  }

  ScanToken& read(std::int64_t t, std::int64_t head, ScanToken& token) const {
    if (const std::int64_t later = t + kTokensAhead; later < step.tokens()) {
      for (const Input* input : {&query, &key, &value, &gate}) input->prefetch(later, head);
      prefetch_row(address(out, later, head), out.dtype, out.shape[2]);
    }
    // The kernels read to the end of the last vector.
    if (shape.ragged() || shape.rows % kMaxLanes != 0) std::fill(token.query, token.out, 0.0F);
    query.read(t, head, token.query);
    key.read(t, head, token.key);
    value.read(t, head, token.value);
    return token;
  }

  decltype(Kernels::store) store_ = kernels_for(out.dtype).store;
  Matrix own_;
  Matrix zeros_;
  std::array<ScanToken, kBlockTokens> tokens_{};
};

template <class Finish>
void run_scan(const Scan& scan, const Finish& finish) {
  const Step& step = scan.step;
  run_tasks(step, scan.out, [&](Task task, float* workspace) {
    Scanner scanner(scan, workspace);
    for (std::int64_t index = task.first_job; index < task.end_job; ++index) {
      scanner.run(step.job(index), step.job(task.after(index)), finish);
    }
  });
}

}  // namespace

recurrent::Parts parts_of(const GatedDeltaSpec& spec) { return shape_of(spec).parts(spec.v_heads); }
recurrent::Parts parts_of(const Mamba2Spec& spec) { return shape_of(spec).parts(spec.heads); }

void run(const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in, const MutableView& state,
         const MutableView& out, const Step& step) {
  constexpr float kEpsilon = 1e-6F;
  const RecurrentKernels& kernels = recurrent_kernels();
  const std::int64_t group = spec.v_heads / spec.k_heads;
  const Input q(in.q, group), k(in.k, group), v(in.v), g(in.g), beta(in.beta);
  const auto k_dim = static_cast<int>(spec.k_dim);
  const float scale = in.scale.value_or(static_cast<float>(1 / std::sqrt(k_dim)));
  const auto rescale = [&](float* x, float factor) {
    if (spec.normalize_qk) factor /= std::sqrt(kernels.sum_squares(x, k_dim) + kEpsilon);
    kernels.scale(x, k_dim, factor);
  };
  run_scan({shape_of(spec), state, out, step, q, k, v, g},
           [&](std::int64_t t, std::int64_t head, ScanToken& token) {
             rescale(token.query, scale);
             rescale(token.key, 1);
             token.decay = std::exp(g.at(t, head));
             token.rate = beta.at(t, head);
           });
}

void run(const Mamba2Spec& spec, const Mamba2Spec::Inputs& in, const MutableView& state,
         const MutableView& out, const Step& step) {
  const std::int64_t group = spec.heads / spec.groups;
  const Input x(in.x), dt(in.dt), a(in.A), b(in.B, group), c(in.C, group), d(in.D.value_or(View()));
  run_scan({shape_of(spec), state, out, step, c, b, x, dt},
           [&](std::int64_t t, std::int64_t head, ScanToken& token) {
             token.rate = dt.at(t, head);
             token.decay = std::exp(token.rate * a.at(head));
             token.skip = in.D ? d.at(head) : 0;
           });
}

}  // namespace octavo::cpu
