// All that the operations know of a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <variant>

#include "base/context.h"
#include "schedule/batch_arrays.h"
#include "schedule/dense.h"
#include "schedule/key_list.h"
#include "schedule/layer.h"

namespace octavo {

/// A plan, and the memory that one of its steps is bound to.
struct BoundStep {
  StepPlan plan;
  std::span<std::byte> scratch;
  View table;  ///< Borrowed from the batch. A recurrent layer has none.

  template <class Kind>
  [[nodiscard]] const Kind& layer() const {
    return get<Kind>(plan.layer);
  }
};

// The operations. Their arguments have met every rule that holds on all devices.

/// Writes rows in a cache's format: each of a step's tokens in its slot, or else in `slots`.
struct Append {
  struct Part {
    View rows;  ///< [tokens, heads, channels]
    MutableView cache;
    Scale scale = 1.0F;
  };

  const AttentionLayer& layer;
  std::initializer_list<Part>
      parts;  ///< Keys and values, or MLA's rows and any scales that lie apart.
  const BoundStep* step;
  View slots = {};
};

struct Attend {
  const BoundStep& step;
  const View& q;
  const View& k_cache;
  const View& v_cache;  ///< For MLA, k_cache again, or its scales if those lie apart.
  ListArrays lists;     ///< For a sparse layer.
  float scale;
  const RunOptions& options;
  const MutableView& out;
};

struct Merge {
  std::span<const View> outs;
  std::span<const View> lses;
  const MutableView& out;
  const MutableView& lse;
};

/// The indexer.
struct SelectKeys {
  const BoundStep& step;
  const View& q;
  const View& weights;  ///< Of rank 0 if all are 1.
  const View& k_cache;
  const MutableView& out;
};

/// Gives each row of `out`, which is int64, its token's write slot or -1.
struct CopySlots {
  const BoundStep& step;
  const MutableView& out;
};

/// `S = decay S + key (rate u)^T`, and `out = scale S^T query + skip value`. With the layer's
/// delta, u is `value - decay S^T key` and decay is `exp(log_decay)`. Without, u is the value and
/// decay is `exp(rate log_decay)`.
struct Scan {
  const BoundStep& step;
  const View& query;
  const View& key;
  const View& value;
  const View& rate;       ///< [tokens, heads]
  const View& log_decay;  ///< [tokens, heads], or with delta, [tokens, heads, key_dim].
  const View& skip;       ///< [heads], or of rank 0 for none.
  float scale;
  const MutableView& state;
  const MutableView& out;
};

struct Convolve {
  const BoundStep& step;
  const Conv1dSpec::Inputs& inputs;
  const MutableView& state;
  const MutableView& out;
};

using Operation = std::variant<Append, Attend, Merge, SelectKeys, CopySlots, Scan, Convolve, Linear,
                               RmsNorm, Activate, Rotate, AddRows, CopyRows, LogSoftmax>;

/// What a device lacks, it refuses by name before it writes.
class Backend {
 public:
  /// Checks that the device can run the plan, and returns how many workers it would use.
  [[nodiscard]] virtual std::int64_t prepare(const Context& context,
                                             const StepPlan& plan) const = 0;

  /// The plan's max_threads is set.
  [[nodiscard]] virtual std::size_t scratch_bytes(const StepPlan& plan) const = 0;

  /// Calls `use` with memory that lasts until the work that `use` starts has finished.
  virtual void lend(const Context& context, std::size_t bytes,
                    const std::function<void(std::byte*)>& use) const = 0;

  /// Reads and schedules a batch that has been checked as far as the host can read it.
  virtual void bind(const Context& context, const BoundStep& step,
                    const BatchArrays& batch) const = 0;

  /// Without waiting, checks that the scratch still holds the step, and returns how many tokens
  /// that is known to have. A device that cannot tell returns 0, and its kernels check.
  [[nodiscard]] virtual std::int64_t verify(const Context& context,
                                            const BoundStep& step) const = 0;

  virtual void run(const Context& context, const Operation& operation) const = 0;

  /// Waits for the device, and throws a fault that it has met since bind.
  virtual void check(const Context& context, const BoundStep& step) const = 0;

  /// For an AttentionLayer. It may wait for the device.
  [[nodiscard]] virtual Description describe(const Context& context,
                                             const BoundStep& step) const = 0;

 protected:
  ~Backend() = default;
};

/// The back end of the call's device. backends/backends.cpp chooses.
const Backend& backend_of(const Check& check);

}  // namespace octavo
