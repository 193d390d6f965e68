// The recurrent layers of hybrid models, over a pool of states that is updated in place.
//
// They take attention's path: plan once, bind once per step, run once per layer. bind and run
// allocate nothing, and throw std::invalid_argument (or TypeError) before they write.
//
// Every token updates the state by the same float32 arithmetic. So the bits of a sequence's outputs
// and states depend neither on its batch, nor on how it is cut into steps, nor on which states are
// saved.
//
// On a GPU, work goes on the stream of the thread's StreamScope. A batch's arrays may lie there or
// on the host, from where bind uploads them. If a kernel finds a fault in a sequence's metadata, it
// treats the sequence as padding. On a GPU, k_dim and state_dim are at most 256, and width at
// most 16.
//
// Arrays of tokens hold the sequences back to back, then padding. Those in the spec's dtype have
// any strides with the last 1. Gates and parameters have any strides, and may also be float32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "octavo/batch.h"
#include "octavo/limits.h"
#include "octavo/plan.h"
#include "octavo/tensor.h"

namespace octavo {

/// `S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = scale S^T q`.
/// The state is [slots, v_heads, k_dim, v_dim] float32, and out is shaped like v.
struct GatedDeltaSpec {
  struct Inputs {
    View q;     ///< [tokens, k_heads, k_dim]
    View k;     ///< [tokens, k_heads, k_dim]
    View v;     ///< [tokens, v_heads, v_dim]
    View g;     ///< The log decay: [tokens, v_heads], or [tokens, v_heads, k_dim] with stride 1.
    View beta;  ///< [tokens, v_heads]
    /// By default `k_dim ** -0.5`.
    std::optional<float> scale = std::nullopt;
  };

  std::int64_t k_heads = 0;
  /// Any multiple of k_heads. Value head h reads q and k of head `h / (v_heads / k_heads)`.
  std::int64_t v_heads = 0;
  std::int64_t k_dim = 0;
  std::int64_t v_dim = 0;
  DType dtype = DType::kFloat32;
  /// Whether q and k are first divided by `sqrt(|x|^2 + 1e-6)`.
  bool normalize_qk = false;
};

/// `H = exp(dt A) H + dt x B^T;  out = H C + D x`.
/// The state is [slots, heads, head_dim, state_dim] float32, and out is shaped like x.
struct Mamba2Spec {
  struct Inputs {
    View x;                                ///< [tokens, heads, head_dim]
    View dt;                               ///< [tokens, heads], after the softplus.
    View A;                                ///< [heads], negative.
    View B;                                ///< [tokens, groups, state_dim]
    View C;                                ///< [tokens, groups, state_dim]
    std::optional<View> D = std::nullopt;  ///< [heads]
  };

  /// Any multiple of groups. Head h reads B and C of group `h / (heads / groups)`.
  std::int64_t heads = 0;
  std::int64_t groups = 0;
  std::int64_t head_dim = 0;
  std::int64_t state_dim = 0;
  DType dtype = DType::kFloat32;
};

enum class Activation : std::int32_t { kNone, kSilu };

/// `out[t] = activation(bias + sum of weight[:, i] x[t - width + 1 + i])`, for each channel.
/// The state is the last inputs, oldest first: [slots, width - 1, channels] with any strides, in
/// the spec's dtype or float32. out is shaped like x.
struct Conv1dSpec {
  struct Inputs {
    View x;                                   ///< [tokens, channels]
    View weight;                              ///< [channels, width]
    std::optional<View> bias = std::nullopt;  ///< [channels]
  };

  std::int64_t channels = 0;
  std::int64_t width = 0;
  DType dtype = DType::kFloat32;
  Activation activation = Activation::kNone;
};

/// Limits fix the size of the scratch. They never change a result's bits.
struct RecurrentLimits {
  /// Slots run from 0 to num_slots - 1. A pool may have more; those are never touched.
  std::int64_t num_slots = 0;
  /// The largest sum(query_lens).
  std::int64_t max_tokens = 0;
  /// The most sequences in a step.
  std::int64_t max_seqs = 0;
  /// The most threads that a step uses; by default, num_threads() when the plan is made.
  /// On a GPU it counts thread blocks, by default as many as can be resident at once.
  std::optional<std::int64_t> max_threads = std::nullopt;
  /// Where the scratch and the arrays of data lie.
  Device device = {};
};

template <class Spec>
class RecurrentBinding;

/// One of the specs above, and its limits. The batch that it binds needs state_slots, and no tree.
template <class Spec>
class RecurrentPlan : public BasicPlan<Spec, RecurrentBinding<Spec>, RecurrentLimits> {
 public:
  RecurrentPlan(const Spec& spec, const RecurrentLimits& limits)
      : RecurrentPlan::BasicPlan(spec, limits) {}
};

/// One step, ready to run. It is a view of its scratch: after another bind on that scratch with
/// the same plan it runs the new step, and after any other write there it throws. On a GPU, a
/// graph that captured run also replays the new step. A GPU verifies only the start of the scratch:
/// if another plan wrote it, run treats every token as padding, and check() throws.
template <class Spec>
class RecurrentBinding {
 public:
  /// Steps each sequence's state through its tokens. Rows of padding are not read, and give 0.
  ///
  /// @param out  In the spec's dtype or float32. Like the state, it overlaps no other array.
  // NOLINTNEXTLINE(readability-redundant-typename): Clang 14 needs it.
  void run(const typename Spec::Inputs& inputs, const MutableView& state,
           const MutableView& out) const;

  /// Waits for a GPU's stream, and throws std::invalid_argument if a kernel has skipped bad
  /// metadata since bind. On any device, it throws if the scratch no longer holds the binding.
  void check() const;

 private:
  friend BasicPlan<Spec, RecurrentBinding, RecurrentLimits>;
  explicit RecurrentBinding(const detail::Bound<Spec>& bound) : bound_(bound) {}

  detail::Bound<Spec> bound_;
};

/// These plan, bind and run one step on scratch of their own. The arrays give the sizes.
void gated_delta_rule(const GatedDeltaSpec::Inputs& inputs, const MutableView& state,
                      const Batch& batch, const MutableView& out, bool normalize_qk = false);
void mamba2_scan(const Mamba2Spec::Inputs& inputs, const MutableView& state, const Batch& batch,
                 const MutableView& out);
void causal_conv1d(const Conv1dSpec::Inputs& inputs, const MutableView& state, const Batch& batch,
                   const MutableView& out, Activation activation = Activation::kNone);

}  // namespace octavo
