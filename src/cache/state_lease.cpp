#include "cache/state_lease.h"

#include <algorithm>
#include <utility>

namespace octavo::cache {

void StateLease::take_working_slots(Store& store, std::int64_t count) {
  while (std::ssize(working_) < count) working_.push_back(store.take_state());
}

void StateLease::restart(Store& store, Id slot) {
  if (slot != kNone) store.states.hold(slot);
  if (start_ != kNone) store.states.drop(start_);
  start_ = slot;
  for (const Snapshot& unused : snapshots_) store.states.drop(unused.slot);
  snapshots_.clear();
  stepped_ = drafts_ = 0;
}

void StateLease::step(Store& store, std::int64_t committed, std::int64_t period,
                      std::int64_t drafts, std::span<Id> save_slots) {
  // A commit may end at any of the last tokens: the drafts, and the one before them.
  const std::int64_t ends = std::min(drafts + 1, std::ssize(save_slots));
  stepped_ += std::ssize(save_slots);
  drafts_ += drafts;
  std::copy_n(working_.begin() + (drafts_ + 1 - ends), ends, save_slots.end() - ends);
  if (period == 0) return;

  // If slots are short, the later block boundaries get the snapshots, since a hit there saves more.
  const std::int64_t last = committed + std::ssize(save_slots) - ends;
  for (std::int64_t end = last - (last % period); end > committed && store.states.available() > 0;
       end -= period) {
    snapshots_.push_back({.block = (end / period) - 1, .slot = store.take_state()});
    save_slots[end - committed - 1] = snapshots_.back().slot;
  }
}

void StateLease::commit(Store& store, std::int64_t committed, std::int64_t accepted,
                        std::int64_t period, std::span<const NodeId> path) {
  const std::int64_t certain = stepped_ - drafts_;
  for (; !snapshots_.empty(); snapshots_.pop_back()) {
    const auto [block, slot] = snapshots_.back();
    if (store.tree[path[block]].state == kNone) store.cache_state(path[block], slot);
    store.states.drop(slot);
  }
  restart(store, working_[accepted - certain]);
  if (period == 0) return;

  for (std::int64_t i = 0; i <= accepted - certain; ++i) {
    const std::int64_t end = committed + certain + i;
    if (end % period != 0 || store.states.available() == 0) continue;
    const NodeId node = path[(end / period) - 1];
    if (store.tree[node].state != kNone) continue;
    const Id slot = std::exchange(working_[i], store.take_state());
    store.cache_state(node, slot);
    store.states.drop(slot);
  }
}

void StateLease::free(Store& store) {
  restart(store, kNone);
  for (const Id slot : working_) store.states.drop(slot);
  working_.clear();
}

}  // namespace octavo::cache
