// Where one request's recurrent state lies, from step to step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/store.h"

namespace octavo::cache {

/// A request writes only its 1 + speculate working slots, and extra slots that a step takes for
/// snapshots. A snapshot is the state at the end of a block, kept for the prefix cache. No step
/// copies a state: a commit makes the slot of the last accepted token the next step's start, and a
/// working slot that holds a snapshot goes to the cache in exchange for a free slot.
class StateLease {
 public:
  [[nodiscard]] bool has_working_slots() const { return !working_.empty(); }
  /// The tokens stepped since the last commit, and how many of the last of them are drafts.
  [[nodiscard]] std::int64_t stepped() const { return stepped_; }
  [[nodiscard]] std::int64_t drafts() const { return drafts_; }
  /// The slot with the state after the last token stepped, or kNone before the first.
  [[nodiscard]] Id latest() const { return stepped_ > 0 ? working_[drafts_] : start_; }
  /// A slot of the request's own.
  [[nodiscard]] Id any_slot() const { return working_.front(); }

  /// `count` slots must be available.
  void take_working_slots(Store& store, std::int64_t count);

  /// Abandons any step, and starts the next from the state in `slot`, or from nothing if kNone.
  void restart(Store& store, Id slot);

  /// Fills in a step's `save_slots`, which must be all kNone on entry. With a nonzero `period`, it
  /// also saves a snapshot at each multiple of `period` tokens, while slots are available.
  void step(Store& store, std::int64_t committed, std::int64_t period, std::int64_t drafts,
            std::span<Id> save_slots);

  /// Accepts the first `accepted` of the tokens stepped. `path` has the node of each of the
  /// request's full blocks, those that these tokens fill included.
  void commit(Store& store, std::int64_t committed, std::int64_t accepted, std::int64_t period,
              std::span<const NodeId> path);

  void free(Store& store);

 private:
  struct Snapshot {
    std::int64_t block;
    Id slot;
  };

  Id start_ = kNone;         // Holds its own reference, even to a working slot.
  std::vector<Id> working_;  // Slot i gets the state after i drafts.
  std::vector<Snapshot> snapshots_;
  std::int64_t stepped_ = 0;
  std::int64_t drafts_ = 0;
};

}  // namespace octavo::cache
