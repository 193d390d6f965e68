// The one driver of the layers whose state is a matrix for each head.
//
// It widens a block of tokens, and tells the kernel where each one's state goes: straight to its
// slot if it is saved, and else to the workspace. A state whose sizes do not suit the kernel stays
// in the workspace, padded with zeros, and is copied in and out.

#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/formats.h"
#include "cpu/recurrent/operations.h"
#include "cpu/recurrent/tasks.h"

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
        stride((ceil_div(padded_columns, kLineFloats) | 1) * kLineFloats),
        vector(round_up(std::max(padded_rows, padded_columns), kLineFloats)) {}

  [[nodiscard]] bool ragged() const { return rows != padded_rows || columns != padded_columns; }

  [[nodiscard]] recurrent::Parts parts(std::int64_t heads) const {
    const std::size_t floats = ((padded_rows + 1) * stride) + (kBlockTokens * 4 * vector);
    return {.count = heads, .elements = rows * columns, .workspace_bytes = floats * sizeof(float)};
  }

  ScanKernel kernel;
  int rows;
  int columns;
  int padded_rows;
  int padded_columns;
  int stride;  // An odd number of lines, so that a column spreads over all sets of the cache.
  int vector;  // Room for a query, a key, a value or an output.
};

Shape shape_of(const GatedDeltaSpec& spec) {
  return {recurrent_kernels().gated_delta, spec.k_dim, spec.v_dim};
}

Shape shape_of(const Mamba2Spec& spec) {
  return {recurrent_kernels().mamba2, spec.head_dim, spec.state_dim};
}

// An input, read as floats.
class Input {
 public:
  explicit Input(const View& view) : view_(view), widen_(kernels_for(view.dtype).widen) {}

  [[nodiscard]] float at(std::int64_t i, std::int64_t j = 0) const {
    if (view_.dtype == DType::kFloat32) return float_at(view_, i, j);
    float value = 0;
    widen_(address(view_, i, j), &value, 1);
    return value;
  }

  void read(std::int64_t token, std::int64_t head, float* to) const {
    widen_(address(view_, token, head), to, static_cast<int>(view_.shape[2]));
  }

 private:
  View view_;
  decltype(Kernels::widen) widen_;
};

class Scanner {
 public:
  Scanner(const Shape& shape, const MutableView& state, const MutableView& out, const Step& step,
          float* workspace)
      : shape_(shape),
        state_(state),
        out_(out),
        step_(step),
        own_{.at = workspace, .stride = shape.stride},
        zeros_{.at = workspace + (shape.padded_rows * shape.stride), .stride = 0} {
    float* next = std::fill_n(zeros_.at, shape.stride, 0.0F);
    for (ScanToken& token : tokens_) {
      for (float** vector : {&token.query, &token.key, &token.value, &token.out}) {
        *vector = next;
        next += shape.vector;
      }
    }
  }

  /// `stage(t, head, token)` fills in the vectors and numbers of the step's token t.
  template <class Stage>
  void run(Task task, const Stage& stage) {
    const auto store = kernels_for(out_.dtype).store;
    for (std::int64_t index = task.first_job; index < task.end_job; ++index) {
      const auto [head, request] = step_.job(index);
      Matrix state = start(request.start_slot, head);
      for (std::int32_t first = request.first_token; first < request.end_token;) {
        const int count = place_block(first, request.end_token, head);
        for (int t = 0; t < count; ++t) stage(first + t, head, cleared(tokens_[t]));
        if (first + count == request.end_token && index + 1 < task.end_job) {
          look_ahead(step_.job(index + 1), count);
        }
        shape_.kernel.run({.start = state,
                           .rows = shape_.padded_rows,
                           .columns = shape_.padded_columns,
                           .tokens = tokens_.data(),
                           .count = count});
        for (int t = 0; t < count; ++t) {
          store(tokens_[t].out, 1, address(out_, first + t, head), static_cast<int>(out_.shape[2]));
        }
        state = tokens_[count - 1].state;
        first += count;
        const std::int32_t slot = step_.save_slot(first - 1);
        if (shape_.ragged() && slot != kNoSlot) copy(state, in_pool(slot, head));
      }
    }
  }

 private:
  [[nodiscard]] Matrix in_pool(std::int32_t slot, std::int64_t head) const {
    return {.at = &float_at(state_, slot, head), .stride = state_.strides[2]};
  }

  void copy(Matrix from, Matrix to) const {
    for (int i = 0; i < shape_.rows; ++i) {
      std::copy_n(from.at + (i * from.stride), shape_.columns, to.at + (i * to.stride));
    }
  }

  [[nodiscard]] Matrix start(std::int32_t slot, std::int64_t head) const {
    if (slot == kNoSlot) return zeros_;
    if (!shape_.ragged()) return in_pool(slot, head);
    std::fill(own_.at, zeros_.at, 0.0F);
    copy(in_pool(slot, head), own_);
    return own_;
  }

  // The kernels read vectors to their padded ends.
  ScanToken& cleared(ScanToken& token) const {
    if (shape_.ragged() || shape_.rows % kLineFloats != 0) std::fill(token.query, token.out, 0.0F);
    return token;
  }

  // Says where the states of the next tokens go, and returns how many make up the block.
  int place_block(std::int32_t first, std::int32_t end, std::int64_t head) {
    const int count = std::min(end - first, kBlockTokens);
    for (int t = 0; t < count; ++t) {
      const std::int32_t slot = step_.save_slot(first + t);
      tokens_[t].state = slot == kNoSlot || shape_.ragged() ? own_ : in_pool(slot, head);
      tokens_[t].ahead = 0;
      if (slot != kNoSlot && shape_.ragged()) return t + 1;
    }
    return count;
  }

  // Each of the block's tokens prefetches one of the first states that the next job will touch.
  void look_ahead(const Job& next, int count) {
    int used = 0;
    const auto add = [&](std::int32_t slot) {
      if (slot == kNoSlot || used == count) return;
      tokens_[used++].ahead = reinterpret_cast<std::uintptr_t>(in_pool(slot, next.part).at);
    };
    const recurrent::Request& request = next.request;
    add(request.start_slot);
    for (int t = 0; t < std::min(request.end_token - request.first_token, kBlockTokens); ++t) {
      const std::int32_t slot = step_.save_slot(request.first_token + t);
      if (slot != request.start_slot) add(slot);
    }
  }

  const Shape& shape_;
  const MutableView& state_;
  const MutableView& out_;
  const Step& step_;
  Matrix own_;
  Matrix zeros_;
  std::array<ScanToken, kBlockTokens> tokens_{};
};

template <class Stage>
void scan(const Shape& shape, const MutableView& state, const MutableView& out, const Step& step,
          const Stage& stage) {
  run_tasks(step, out, [&](Task task, float* workspace) {
    Scanner(shape, state, out, step, workspace).run(task, stage);
  });
}

}  // namespace

recurrent::Parts parts_of(const GatedDeltaSpec& spec) { return shape_of(spec).parts(spec.v_heads); }
recurrent::Parts parts_of(const Mamba2Spec& spec) { return shape_of(spec).parts(spec.heads); }

void run(const GatedDeltaSpec& spec, const GatedDeltaSpec::Inputs& in, const MutableView& state,
         const MutableView& out, const Step& step) {
  constexpr float kEpsilon = 1e-6F;
  const RecurrentKernels& kernels = recurrent_kernels();
  const Input q(in.q), k(in.k), v(in.v), g(in.g), beta(in.beta);
  const std::int64_t group = spec.v_heads / spec.k_heads;
  const auto k_dim = static_cast<int>(spec.k_dim);
  const auto rescale = [&](float* x, float factor) {
    if (spec.normalize_qk) factor /= std::sqrt(kernels.sum_squares(x, k_dim) + kEpsilon);
    kernels.scale(x, k_dim, factor);
  };
  scan(shape_of(spec), state, out, step, [&](std::int64_t t, std::int64_t head, ScanToken& token) {
    q.read(t, head / group, token.query);
    k.read(t, head / group, token.key);
    v.read(t, head, token.value);
    rescale(token.query, in.scale.value_or(static_cast<float>(1 / std::sqrt(k_dim))));
    rescale(token.key, 1);
    token.decay = std::exp(g.at(t, head));
    token.rate = beta.at(t, head);
  });
}

void run(const Mamba2Spec& spec, const Mamba2Spec::Inputs& in, const MutableView& state,
         const MutableView& out, const Step& step) {
  const Input x(in.x), dt(in.dt), a(in.A), b(in.B), c(in.C), d(in.D.value_or(View()));
  const std::int64_t group = spec.heads / spec.groups;
  scan(shape_of(spec), state, out, step, [&](std::int64_t t, std::int64_t head, ScanToken& token) {
    c.read(t, head / group, token.query);
    b.read(t, head / group, token.key);
    x.read(t, head, token.value);
    token.rate = dt.at(t, head);
    token.decay = std::exp(token.rate * a.at(head));
    token.skip = in.D ? d.at(head) : 0;
  });
}

}  // namespace octavo::cpu
