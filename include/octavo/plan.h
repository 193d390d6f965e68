// The planned path: plan once, bind once per step, append and run once per layer.
//
// bind, append and run allocate nothing. Each checks all of its arguments before it writes, and
// throws std::invalid_argument (or TypeError) with the caller's memory unchanged.
//
// On a GPU they put work on the stream of a StreamScope and do not wait. append and run launch the
// same kernels for every batch, so a captured graph runs whichever step was bound last. Metadata
// may lie on the GPU or on the host. From the host it is uploaded, which a graph cannot capture.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "octavo/batch.h"
#include "octavo/description.h"
#include "octavo/limits.h"
#include "octavo/spec.h"
#include "octavo/tensor.h"

namespace octavo {

namespace detail {
struct PlanAccess;

/// All that a binding holds.
template <class Spec>
struct Bound {
  Spec spec;
  Limits limits;
  std::span<std::byte> scratch;
  View table;
};
}  // namespace detail

struct RunOptions {
  /// Multiplies q . k; by default `head_dim ** -0.5`.
  std::optional<float> scale = std::nullopt;
  /// [tokens, q_heads] float32, to receive the natural log of each row's softmax denominator.
  std::optional<MutableView> lse = std::nullopt;
  /// [q_heads] float32: one more logit with no value, neither scaled nor capped. It counts in the
  /// lse, so a caller who merges parts gives the sinks to exactly one of them.
  std::optional<View> sinks = std::nullopt;
  /// [q_heads] float32: `slope * |query position - key position|` is taken off each capped score.
  std::optional<View> alibi_slopes = std::nullopt;
  KvScales kv_scales = {};
  /// [tokens, topk or fewer] or [tokens, kv_heads, topk or fewer], int32 or int64, for a spec with
  /// a topk: the positions in its own sequence that a token sees, in place of every other rule, or
  /// else its blocks. A negative entry is padding, and a repeated one counts each time.
  std::optional<View> indices = std::nullopt;
};

/// A spec and its limits, for any operation. It is immutable, so threads may share it. Calls that
/// share a scratch take turns, so each thread should have its own.
template <class Spec, class Result, class Bounds = Limits>
class BasicPlan {
 public:
  BasicPlan(const Spec& spec, const Bounds& limits);

  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const Bounds& limits() const { return limits_; }

  /// The scratch that bind needs, at any alignment and with any content.
  [[nodiscard]] std::size_t scratch_bytes() const;

  /// Checks a step and writes its schedule into `scratch`.
  ///
  /// The lengths are copied. The block table and the scratch are borrowed, and must outlive the
  /// binding. After changing the table, bind again.
  [[nodiscard]] Result bind(std::span<std::byte> scratch, const Batch& batch) const;

 private:
  friend struct detail::PlanAccess;

  Spec spec_;
  Bounds limits_;
  bool split_ = true;
};

/// One step, ready to run. It is a view of its scratch: after another bind on that scratch with
/// the same plan and table it runs the new step, and after any other write there it throws.
class Binding {
 public:
  /// Stores the step's keys and values at the last query_len positions of each sequence.
  /// Two tokens that the table sends to one slot are refused. A shard stores only its own.
  ///
  /// @param k, v  [tokens, kv_heads, dim]. Rows past sum(query_lens) are not read.
  /// @param k_cache, v_cache  [blocks, block_size, kv_heads, dim], any strides with the last 1.
  void append(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
              const KvScales& scales = {}) const;

  /// Computes `softmax(scale * q K^T) V` over the keys that each query sees.
  /// A row that is padding, or that sees no key, gets out 0 and lse -inf. With sinks, a live row
  /// that sees no key gets its sink as lse.
  ///
  /// @param q    [tokens, q_heads, head_dim]. Rows past sum(query_lens) are not read.
  /// @param out  [tokens, q_heads, v_dim], in the spec's dtype or float32. It overlaps no input.
  void run(const View& q, const View& k_cache, const View& v_cache, const MutableView& out,
           const RunOptions& options = {}) const;

  /// On a GPU, waits for the stream, and throws std::invalid_argument if a kernel has met bad
  /// metadata since bind. That sequence was treated as padding. On the CPU, bind itself throws.
  void check() const;

  /// On a GPU, it waits for the stream.
  [[nodiscard]] Description describe() const;

 private:
  friend BasicPlan<AttentionSpec, Binding>;
  explicit Binding(const detail::Bound<AttentionSpec>& bound) : bound_(bound) {}

  detail::Bound<AttentionSpec> bound_;
};

using Plan = BasicPlan<AttentionSpec, Binding>;

}  // namespace octavo
