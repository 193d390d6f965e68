// The one driver of the layers whose state is a matrix for each head.
//
// A job is a bundle of neighbouring heads. They take turns at a few tokens, so they share the work
// of widening a common query and key, and the memory pages of those tokens' rows.
//
// The kernel takes a block of the tokens at a time. A block ends where a state is saved, and the
// kernel writes that straight to its slot; other states go to the workspace. A state whose sizes do
// not suit the kernel stays in the workspace, padded with zeros, and is copied in and out.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/operations.h"
#include "backends/cpu/panel.h"
#include "backends/cpu/recurrent/scan_inputs.h"
#include "backends/cpu/recurrent/tasks.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

constexpr int kTurnTokens = 48;
constexpr int kLineFloats = kCacheLine / sizeof(float);

// Rows of 16 heads of 128 fill a page of memory. Large states are bundled less, to bound the
// scratch.
constexpr std::int64_t kBundleFloats = (1200 << 10) / sizeof(float);
constexpr std::int64_t kMaxBundleHeads = 16;

// A head's sizes, and the layout of a workspace: a row of zeros, the tokens' arrays, and the
// states.
struct Shape {
  explicit Shape(const ScanLayer& layer)
      : kernel(layer.delta ? recurrent_kernels().delta_scan : recurrent_kernels().plain_scan),
        rows(static_cast<int>(layer.delta ? layer.key_dim : layer.value_dim)),
        columns(static_cast<int>(layer.delta ? layer.value_dim : layer.key_dim)),
        padded_rows(round_up(rows, kernel.row_step)),
        padded_columns(round_up(columns, kernel.column_step)),
        stride(padded_stride(padded_columns)),
        vector(round_up(std::max(rows, columns), kTokenPadding)),
        most_bundle_heads(std::clamp<std::int64_t>(kBundleFloats / state_floats(), 1,
                                                   std::min(layer.heads, kMaxBundleHeads))) {}

  [[nodiscard]] bool ragged() const { return rows != padded_rows || columns != padded_columns; }
  [[nodiscard]] int state_floats() const { return padded_rows * stride; }

  // An odd number of lines, like the stride.
  [[nodiscard]] int token_floats() const { return (6 * vector) + kLineFloats; }

  ScanKernel kernel;
  int rows;
  int columns;
  int padded_rows;
  int padded_columns;
  int stride;
  int vector;  // Room for each array of a ScanToken.
  std::int64_t most_bundle_heads;
};

// The largest bundle that gives no worker more heads of a sequence than single heads would.
std::int64_t bundle_heads(const ScanLayer& layer, const Shape& shape, std::int64_t workers) {
  const std::int64_t share = ceil_div(layer.heads, workers);
  std::int64_t heads = shape.most_bundle_heads;
  while (share % heads != 0) --heads;
  return heads;
}

// One head of a sequence, before one of its tokens.
struct Place {
  [[nodiscard]] bool is_start() const { return token == sequence->first_token; }

  const Sequence* sequence;
  std::int32_t token;
  std::int64_t head;
};

// Steps jobs through their tokens, in one worker's workspace.
class Scanner {
 public:
  Scanner(const Scan& scan, const HostStep& host, const Shape& shape, std::int64_t bundle,
          float* workspace)
      : scan_(scan),
        step_(host),
        shape_(shape),
        bundle_(bundle),
        zeros_{.at = workspace, .stride = 0} {
    float* next = std::fill_n(workspace, shape_.stride, 0.0F);
    for (ScanToken& token : tokens_) {
      token.query = next;
      token.key = token.query + shape_.vector;
      token.channel_decays = token.key + shape_.vector;
      token.decayed_key = token.channel_decays + shape_.vector;
      token.value = token.decayed_key + shape_.vector;
      token.out = token.value + shape_.vector;
      next += shape_.token_floats();
    }
    states_ = next;
  }

  void run(const Job& job, const Job& next_job) {
    const std::int32_t end = job.sequence.end_token();
    const std::int64_t first_head = job.part * bundle_;
    const std::int64_t end_head = std::min(first_head + bundle_, layer_.heads);
    const auto after = [&](Place place) -> Place {
      if (place.head + 1 < end_head) return {place.sequence, place.token, place.head + 1};
      if (place.token + kTurnTokens < end)
        return {place.sequence, place.token + kTurnTokens, first_head};
      return {&next_job.sequence, next_job.sequence.first_token, next_job.part * bundle_};
    };
    for (std::int32_t token = job.sequence.first_token; token < end; token += kTurnTokens) {
      const std::span tokens = std::span(tokens_).first(std::min(kTurnTokens, end - token));
      for (std::int64_t head = first_head; head < end_head; ++head) {
        const Place place{&job.sequence, token, head};
        if (has_new_keys(head)) read_keys(place, tokens);
        read_values(place, tokens);
        step(place, tokens, after(place));
        write_outputs(place, tokens);
      }
    }
  }

 private:
  // Whether a head must read its queries and keys: it starts a bundle or a group.
  [[nodiscard]] bool has_new_keys(std::int64_t head) const {
    return head % bundle_ == 0 || head % group_ == 0;
  }

  // Takes one head through its turn, and prefetches for the `next` turn.
  void step(Place place, std::span<const ScanToken> tokens, Place next) const {
    const RowsAhead ahead[] = {rows_ahead(scan_.value, next.token, next.head),
                               rows_ahead(scan_.out, next.token, next.head),
                               rows_ahead(scan_.log_decay, next.token, next.head),
                               rows_ahead(scan_.rate, next.token, next.head),
                               rows_ahead(scan_.query, next.token, next.head / group_),
                               rows_ahead(scan_.key, next.token, next.head / group_)};
    const int arrays_ahead = static_cast<int>(std::size(ahead)) - (has_new_keys(next.head) ? 0 : 2);
    const std::int64_t* const slots = step_.slots + place.token;
    const auto count = static_cast<int>(tokens.size());
    const Matrix own = in_workspace(place.head);
    Matrix from = start(place);
    for (int first = 0, end = 1; first < count; first = end++) {
      // All but a block's last token step in place, which only the workspace allows.
      while (from.at == own.at && end < count && slots[end - 1] == kNoSlot) ++end;
      const std::int64_t slot = slots[end - 1];
      const Matrix to = home(slot, place.head);
      const Matrix next_state =
          end < count ? home(slots[end], place.head) : home(slot_before(next), next.head);
      run_block_({.start = from,
                  .end = to,
                  .rows = shape_.padded_rows,
                  .columns = shape_.padded_columns,
                  .tokens = &tokens[first],
                  .count = end - first,
                  .skip = scan_.skip.rank != 0 ? skip_.at(place.head) : 0,
                  .state_ahead = reinterpret_cast<std::uintptr_t>(next_state.at),
                  .rows_ahead = ahead,
                  .arrays_ahead = end < count ? 0 : arrays_ahead});
      if (slot != kNoSlot && shape_.ragged()) copy(own, in_pool(slot, place.head));
      from = to;
    }
  }

  // The slot that holds the state at a place, if any.
  [[nodiscard]] std::int64_t slot_before(Place place) const {
    return place.is_start() ? place.sequence->start_slot : step_.slots[place.token - 1];
  }

  [[nodiscard]] Matrix in_workspace(std::int64_t head) const {
    return {.at = states_ + (head % bundle_ * shape_.state_floats()), .stride = shape_.stride};
  }

  [[nodiscard]] Matrix in_pool(std::int64_t slot, std::int64_t head) const {
    return {.at = &float_at(scan_.state, slot, head), .stride = scan_.state.strides[2]};
  }

  // Where the kernel finds or leaves the state of a slot.
  [[nodiscard]] Matrix home(std::int64_t slot, std::int64_t head) const {
    return slot == kNoSlot || shape_.ragged() ? in_workspace(head) : in_pool(slot, head);
  }

  void copy(Matrix from, Matrix to) const {
    for (int i = 0; i < shape_.rows; ++i) {
      std::copy_n(from.at + (i * from.stride), shape_.columns, to.at + (i * to.stride));
    }
  }

  [[nodiscard]] Matrix start(Place place) const {
    const std::int64_t slot = slot_before(place);
    if (place.is_start() && slot == kNoSlot) return zeros_;
    const Matrix state = home(slot, place.head);
    if (place.is_start() && shape_.ragged()) {
      std::fill_n(state.at, shape_.state_floats(), 0.0F);
      copy(in_pool(slot, place.head), state);
    }
    return state;
  }

  void read_keys(Place place, std::span<ScanToken> tokens) const {
    query_.read(place.token, place.head / group_, tokens, &ScanToken::query);
    key_.read(place.token, place.head / group_, tokens, &ScanToken::key);
    if (!layer_.delta) return;
    for (const ScanToken& token : tokens) {
      const float query_factor = normalized(token.query, scan_.scale);
      const float key_factor = normalized(token.key, 1);
      kernels_.scale(token.query, key_floats_, query_factor);
      if (layer_.normalize) kernels_.scale(token.key, key_floats_, key_factor);
    }
  }

  // The factor, over the length of a query or a key if the layer divides by that.
  [[nodiscard]] float normalized(const float* x, float factor) const {
    constexpr float kEpsilon = 1e-6F;
    return layer_.normalize ? factor / std::sqrt(kernels_.sum_squares(x, key_floats_) + kEpsilon)
                            : factor;
  }

  void read_values(Place place, std::span<ScanToken> tokens) const {
    value_.read(place.token, place.head, tokens, &ScanToken::value);
    rate_.read(place.token, place.head, tokens, &ScanToken::rate);
    if (channel_decay_) {
      log_decay_.read(place.token, place.head, tokens, &ScanToken::channel_decays);
      for (ScanToken& token : tokens) {
        token.decay = 1;
        kernels_.prepare_decays(token, key_floats_);
      }
    } else {
      log_decay_.read(place.token, place.head, tokens, &ScanToken::decay);
      for (ScanToken& token : tokens)
        token.decay = std::exp(layer_.delta ? token.decay : token.rate * token.decay);
    }
  }

  void write_outputs(Place place, std::span<const ScanToken> tokens) const {
    std::byte* const to = address(scan_.out, place.token, place.head);
    const std::ptrdiff_t stride = stride_bytes(scan_.out, 0);
    for (std::ptrdiff_t t = 0; t < std::ssize(tokens); ++t)
      store_(tokens[t].out, to + (t * stride), static_cast<int>(layer_.value_dim));
  }

  const Scan& scan_;
  const HostStep& step_;
  const Shape shape_;
  const std::int64_t bundle_;  // The heads of a job.
  const ScanLayer& layer_ = scan_.step.layer<ScanLayer>();
  const std::int64_t group_ = layer_.heads / layer_.key_heads;  // The heads of a key.
  const int key_floats_ = round_up(static_cast<int>(layer_.key_dim), kTokenPadding);
  const RecurrentKernels& kernels_ = recurrent_kernels();
  const bool channel_decay_ = scan_.log_decay.rank == 3;
  decltype(ScanKernel::run) run_block_ =
      channel_decay_ ? kernels_.channel_delta_scan : shape_.kernel.run;
  const ScanInput query_{scan_.query}, key_{scan_.key}, value_{scan_.value}, rate_{scan_.rate},
      log_decay_{scan_.log_decay}, skip_{scan_.skip};
  decltype(Kernels::store) store_ = kernels_for(scan_.out.dtype).store;
  Matrix zeros_;
  float* states_;
  std::array<ScanToken, kTurnTokens> tokens_{};
};

}  // namespace

Needs needs_of(const ScanLayer& layer, const Limits& /*limits*/) {
  const Shape shape(layer);
  const std::size_t floats = shape.stride + (kTurnTokens * shape.token_floats()) +
                             (shape.most_bundle_heads * shape.state_floats());
  return {.workspace_bytes = floats * sizeof(float)};
}

void run(const Context& context, const Scan& scan) {
  const auto& layer = scan.step.layer<ScanLayer>();
  const HostStep step(scan.step);
  const Shape shape(layer);
  const std::int64_t bundle = bundle_heads(layer, shape, step.workers(context).count);
  const auto run_task = [&](float* workspace, const Jobs& jobs) {
    Scanner scanner(scan, step, shape, bundle, workspace);
    jobs.for_each([&](const Job& job, const Job& next) { scanner.run(job, next); });
  };
  run_tasks(context, step,
            {ceil_div(layer.heads, bundle), bundle * layer.key_dim * layer.value_dim}, scan.out,
            std::cref(run_task));
}

}  // namespace octavo::cpu
