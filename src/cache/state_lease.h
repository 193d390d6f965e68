// Where one request's recurrent state lies, from step to step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/store.h"

namespace octavo::cache {

/// A request writes only its working slots, and spare ones taken for a step's snapshots. No state
/// is ever copied: a commit names the slot of the last accepted token as the next start, and a
/// working slot that holds a snapshot goes to the cache in exchange for another.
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

  /// That many must be available.
  void take_working_slots(Store& store, std::int64_t count);

  /// Abandons any step, and starts the next from a cached snapshot, or from nothing.
  void restart(Store& store, Id snapshot);

  /// Fills in a step's save slots, which come as kNone. With a `period`, the state after every
  /// such number of tokens is saved too, as far as there are slots.
  void step(Store& store, std::int64_t committed, std::int64_t period, std::int64_t drafts,
            std::span<Id> save_slots);

  /// Accepts the first tokens stepped. `path` has the nodes of the blocks that are full with them.
  void commit(Store& store, std::int64_t committed, std::int64_t accepted, std::int64_t period,
              std::span<const NodeId> path);

  void free(Store& store);

 private:
  struct Snapshot {
    std::int64_t block;
    Id slot;
  };

  Id start_ = kNone;         // Held once more, whether it is a working slot or a snapshot.
  std::vector<Id> working_;  // Slot i gets the state after i drafts.
  std::vector<Snapshot> snapshots_;
  std::int64_t stepped_ = 0;
  std::int64_t drafts_ = 0;
};

}  // namespace octavo::cache
