// The one driver of the layers whose state is a matrix for each head.
//
// It widens a block of tokens at a time. A block ends where a state is saved, and the kernel writes
// that straight to its slot; other states go to the workspace. A state whose sizes do not suit the
// kernel stays in the workspace, padded with zeros, and is copied in and out.

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/panel.h"
#include "backends/cpu/recurrent/tasks.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

constexpr int kBlockTokens = 32;
constexpr int kLineFloats = kCacheLine / sizeof(float);

// A head's sizes, and the layout of a workspace: a state, a row of zeros, and the tokens' vectors.
struct Shape {
  explicit Shape(const ScanLayer& layer)
      : kernel(layer.delta ? recurrent_kernels().delta_scan : recurrent_kernels().plain_scan),
        rows(static_cast<int>(layer.delta ? layer.key_dim : layer.value_dim)),
        columns(static_cast<int>(layer.delta ? layer.value_dim : layer.key_dim)),
        padded_rows(round_up(rows, kernel.row_step)),
        padded_columns(round_up(columns, kernel.column_step)),
        stride(padded_stride(padded_columns)),
        vector(round_up(std::max(padded_rows, padded_columns), kLineFloats)) {}

  [[nodiscard]] bool ragged() const { return rows != padded_rows || columns != padded_columns; }

  // An odd number of lines, like the stride.
  [[nodiscard]] int token_floats() const { return (6 * vector) + kLineFloats; }

  ScanKernel kernel;
  int rows;
  int columns;
  int padded_rows;
  int padded_columns;
  int stride;
  int vector;  // Room for each array of a ScanToken.
};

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

// Steps jobs through their tokens, in one worker's workspace.
class Scanner {
 public:
  Scanner(const Scan& scan, const HostStep& host, float* workspace)
      : scan_(scan),
        step_(host),
        own_{.at = workspace, .stride = shape_.stride},
        zeros_{.at = workspace + (shape_.padded_rows * shape_.stride), .stride = 0} {
    float* next = std::fill_n(zeros_.at, shape_.stride, 0.0F);
    for (ScanToken& token : tokens_) {
      token.query = next;
      token.key = token.query + shape_.vector;
      token.value = token.key + shape_.vector;
      token.channel_decays = token.value + shape_.vector;
      token.decayed_key = token.channel_decays + shape_.vector;
      token.out = token.decayed_key + shape_.vector;
      next += shape_.token_floats();
    }
  }

  void run(const Job& job, const Job& next) {
    const auto& [head, sequence] = job;
    Matrix from = start(sequence.start_slot, head);
    for (std::int32_t first = sequence.first_token; first < sequence.end_token();) {
      // All but a block's last token step in place, which only the workspace allows.
      const std::int32_t end =
          from.at == own_.at ? block_end(first, sequence.end_token()) : first + 1;
      for (std::int32_t t = first; t < end; ++t) read(t, head, tokens_[t - first]);
      const std::int64_t slot = step_.slots[end - 1];
      const Matrix to = home(slot, head);
      const Matrix ahead = end < sequence.end_token() ? home(step_.slots[end], head)
                                                      : home(next.sequence.start_slot, next.part);
      run_block_({.start = from,
                  .end = to,
                  .ahead = reinterpret_cast<std::uintptr_t>(ahead.at),
                  .rows = shape_.padded_rows,
                  .columns = shape_.padded_columns,
                  .tokens = tokens_.data(),
                  .count = end - first});
      for (std::int32_t t = first; t < end; ++t) {
        store_(tokens_[t - first].out, address(out_, t, head), static_cast<int>(out_.shape[2]));
      }
      if (slot != kNoSlot && shape_.ragged()) copy(own_, in_pool(slot, head));
      from = to;
      first = end;
    }
  }

 private:
  [[nodiscard]] Matrix in_pool(std::int64_t slot, std::int64_t head) const {
    return {.at = &float_at(scan_.state, slot, head), .stride = scan_.state.strides[2]};
  }

  // Where the kernel finds or leaves the state of a slot.
  [[nodiscard]] Matrix home(std::int64_t slot, std::int64_t head) const {
    return slot == kNoSlot || shape_.ragged() ? own_ : in_pool(slot, head);
  }

  void copy(Matrix from, Matrix to) const {
    for (int i = 0; i < shape_.rows; ++i) {
      std::copy_n(from.at + (i * from.stride), shape_.columns, to.at + (i * to.stride));
    }
  }

  [[nodiscard]] Matrix start(std::int64_t slot, std::int64_t head) const {
    if (slot == kNoSlot) return zeros_;
    if (shape_.ragged()) {
      std::fill(own_.at, zeros_.at, 0.0F);
      copy(in_pool(slot, head), own_);
    }
    return home(slot, head);
  }

  [[nodiscard]] std::int32_t block_end(std::int32_t first, std::int32_t last_end) const {
    const std::int32_t most = std::min(first + kBlockTokens, last_end);
    std::int32_t end = first + 1;
    while (end < most && step_.slots[end - 1] == kNoSlot) ++end;
    return end;
  }

  void read(std::int64_t t, std::int64_t head, ScanToken& token) const {
    if (const std::int64_t later = t + kTokensAhead; later < step_.tokens()) {
      for (const Input* input : {&query_, &key_, &value_, layer_.delta ? &log_decay_ : &rate_})
        input->prefetch(later, head);
      prefetch_row(address(out_, later, head), out_.dtype, out_.shape[2]);
    }
    // The kernels read to the end of the last vector.
    if (shape_.ragged() || shape_.rows % kMaxLanes != 0) std::fill(token.query, token.out, 0.0F);
    query_.read(t, head, token.query);
    key_.read(t, head, token.key);
    value_.read(t, head, token.value);
    token.rate = rate_.at(t, head);
    if (layer_.delta) {
      rescale(token.query, scan_.scale);
      rescale(token.key, 1);
      token.decay = channel_decay_ ? 1 : std::exp(log_decay_.at(t, head));
      if (channel_decay_) {
        log_decay_.read(t, head, token.channel_decays);
        kernels_.prepare_decays(token, shape_.rows);
      }
    } else {
      token.decay = std::exp(token.rate * log_decay_.at(t, head));
      token.skip = scan_.skip.rank != 0 ? skip_.at(head) : 0;
    }
  }

  // Of a query or a key.
  void rescale(float* x, float factor) const {
    constexpr float kEpsilon = 1e-6F;
    if (layer_.normalize) factor /= std::sqrt(kernels_.sum_squares(x, shape_.rows) + kEpsilon);
    kernels_.scale(x, shape_.rows, factor);
  }

  const Scan& scan_;
  const HostStep& step_;
  const ScanLayer& layer_ = scan_.step.layer<ScanLayer>();
  const Shape shape_{layer_};
  const MutableView& out_ = scan_.out;
  const RecurrentKernels& kernels_ = recurrent_kernels();
  const bool channel_decay_ = scan_.log_decay.rank == 3;
  decltype(ScanKernel::run) run_block_ =
      channel_decay_ ? kernels_.channel_delta_scan : shape_.kernel.run;
  const Input query_{scan_.query, layer_.heads / layer_.key_heads};
  const Input key_{scan_.key, layer_.heads / layer_.key_heads};
  const Input value_{scan_.value}, rate_{scan_.rate}, log_decay_{scan_.log_decay},
      skip_{scan_.skip};
  decltype(Kernels::store) store_ = kernels_for(out_.dtype).store;
  Matrix own_;
  Matrix zeros_;
  std::array<ScanToken, kBlockTokens> tokens_{};
};

}  // namespace

Needs needs_of(const ScanLayer& layer, const Limits& /*limits*/) {
  const Shape shape(layer);
  const std::size_t floats =
      ((shape.padded_rows + 1) * shape.stride) + (kBlockTokens * shape.token_floats());
  return {.workspace_bytes = floats * sizeof(float)};
}

void run(const Context& context, const Scan& scan) {
  const auto& layer = scan.step.layer<ScanLayer>();
  const HostStep step(scan.step);
  const auto run_task = [&](float* workspace, const Jobs& jobs) {
    Scanner scanner(scan, step, workspace);
    jobs.for_each([&](const Job& job, const Job& next) { scanner.run(job, next); });
  };
  run_tasks(context, step, {layer.heads, layer.key_dim * layer.value_dim}, scan.out,
            std::cref(run_task));
}

}  // namespace octavo::cpu
