// Reference counts and the order of eviction, for KV blocks and for state slots alike.
#pragma once

#include <cstdint>
#include <vector>

namespace octavo::cache {

using Id = std::int32_t;
using NodeId = std::int64_t;
inline constexpr Id kNone = -1;

/// Ids from 0 to capacity - 1. An id that is cached for a node of the prefix tree keeps its content
/// when its last holder drops it, and waits in a queue to be evicted, least recently used first.
/// Every operation takes constant time, and memory grows only with the ids that have been used.
class IdPool {
 public:
  explicit IdPool(std::int64_t capacity) : capacity_(capacity) {}

  void grow(std::int64_t capacity) { capacity_ = capacity; }

  /// Ids without a holder.
  [[nodiscard]] std::int64_t available() const { return capacity_ - held_; }
  /// No id from this one on has ever been taken.
  [[nodiscard]] std::int64_t touched() const { return std::ssize(entries_); }
  [[nodiscard]] bool is_shared(Id id) const { return entries_[id].holders > 1; }
  [[nodiscard]] NodeId node_of(Id id) const { return entries_[id].node; }

  /// The node whose id must be evicted before the next take(), or kNone if an id is free.
  [[nodiscard]] NodeId victim() const {
    return returned_.empty() && std::ssize(entries_) == capacity_ ? node_of(oldest_) : kNone;
  }

  /// Returned ids go out again before fresh ones, so that unused memory stays untouched.
  Id take() {
    if (returned_.empty()) {
      returned_.push_back(static_cast<Id>(entries_.size()));
      entries_.emplace_back();
    }
    const Id id = returned_.back();
    returned_.pop_back();
    entries_[id].holders = 1;
    ++held_;
    return id;
  }

  /// Adds a holder to an id that is held or cached.
  Id hold(Id id) {
    if (entries_[id].holders++ == 0) {
      unlink(id);
      ++held_;
    }
    return id;
  }

  void drop(Id id) {
    Entry& entry = entries_[id];
    if (--entry.holders > 0) return;
    --held_;
    if (entry.node == kNone) {
      returned_.push_back(id);
      return;
    }
    entry.older = newest_;
    entry.newer = kNone;
    (newest_ == kNone ? oldest_ : entries_[newest_].newer) = id;
    newest_ = id;
  }

  /// Caches an id that is held.
  void cache(Id id, NodeId node) { entries_[id].node = node; }

  void uncache(Id id) {
    entries_[id].node = kNone;
    if (entries_[id].holders > 0) return;
    unlink(id);
    returned_.push_back(id);
  }

 private:
  struct Entry {
    NodeId node = kNone;
    std::int64_t holders = 0;
    Id older = kNone;
    Id newer = kNone;
  };

  void unlink(Id id) {
    const Entry& entry = entries_[id];
    (entry.older == kNone ? oldest_ : entries_[entry.older].newer) = entry.newer;
    (entry.newer == kNone ? newest_ : entries_[entry.newer].older) = entry.older;
  }

  std::int64_t capacity_;
  std::int64_t held_ = 0;
  std::vector<Entry> entries_;
  std::vector<Id> returned_;
  Id oldest_ = kNone;
  Id newest_ = kNone;
};

}  // namespace octavo::cache
