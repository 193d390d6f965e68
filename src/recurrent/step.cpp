#include "recurrent/step.h"

#include <algorithm>
#include <tuple>

#include "core/access.h"
#include "core/arithmetic.h"
#include "core/rules.h"
#include "core/scratch.h"

namespace octavo::recurrent {
namespace {

// Cost counts tokens. Moving a state from and to memory takes as long as this many.
constexpr std::int32_t kStateCost = 3;

// Work is cost times elements. Less than the first is not worth waking a thread for. A task starts
// with nothing prefetched, so a thread gets several only if each is at least the second.
constexpr std::int64_t kThreadWork = std::int64_t{1} << 15;
constexpr std::int64_t kTaskWork = std::int64_t{1} << 21;
constexpr std::int64_t kMaxTasksPerThread = 16;

std::int64_t count_tasks(std::int64_t work, std::int64_t threads) {
  if (work < threads * kThreadWork) return ceil_div(work, kThreadWork);
  return threads * std::clamp<std::int64_t>(work / threads / kTaskWork, 1, kMaxTasksPerThread);
}

struct Sequence {
  std::int32_t index;
  std::int32_t first_token;
  std::int32_t end_token;
  std::int32_t slot;  // kNoSlot for padding.
  bool has_state;
};

// Calls `body` for each sequence that has tokens.
template <class Body>
void for_each_sequence(const Batch& batch, const Body& body) {
  const View slots = batch.state_slots.value_or(View());
  std::int32_t tokens = 0;
  for (std::int32_t i = 0; i < sequences_of(batch); ++i) {
    const std::int32_t first = tokens;
    tokens += static_cast<std::int32_t>(integer_at(batch.query_lens, i));
    if (tokens == first) continue;
    const std::int64_t slot = std::max<std::int64_t>(integer_at(slots, i), kNoSlot);
    body(Sequence{.index = i,
                  .first_token = first,
                  .end_token = tokens,
                  .slot = static_cast<std::int32_t>(slot),
                  .has_state = slot != kNoSlot && flag_at(batch.has_state, i)});
  }
}

std::int32_t slot_after(const Batch& batch, const Sequence& sequence, std::int32_t token) {
  if (!batch.save_slots) return token + 1 == sequence.end_token ? sequence.slot : kNoSlot;
  return static_cast<std::int32_t>(
      std::max<std::int64_t>(integer_at(*batch.save_slots, token), kNoSlot));
}

}  // namespace

std::uint64_t identity_of(const Facts& spec, const RecurrentLimits& limits) {
  const std::int64_t sizes[] = {limits.num_slots, limits.max_tokens, limits.max_seqs,
                                limits.max_threads.value_or(0)};
  return hash(&spec) ^ hash(&sizes);
}

Step::Step(const Layer& layer, const RecurrentLimits& limits, std::byte* scratch)
    : layer_(layer),
      limits_(limits),
      workspace_stride_(round_up(layer.parts.workspace_bytes, Carver::kAlignment)) {
  Carver carver(scratch);
  header_ = carver.take<Header>(1);
  requests_ = carver.take<Request>(limits.max_seqs);
  saves_ = carver.take<std::int32_t>(limits.max_tokens);
  writes_ = carver.take<Write>(limits.max_tokens);
  workspaces_ = carver.take<std::byte>(limits.max_threads.value_or(1) * workspace_stride_);
  bytes_ = carver.bytes();
}

void refuse_clashes(const Check& check, const Batch& batch, Write* room) {
  Write* end = room;
  for_each_sequence(batch, [&](const Sequence& sequence) {
    if (sequence.slot == kNoSlot) return;
    for (std::int32_t token = sequence.first_token; token < sequence.end_token; ++token) {
      const std::int32_t slot = slot_after(batch, sequence, token);
      if (slot != kNoSlot) *end++ = {slot, batch.save_slots ? token : sequence.index};
    }
  });
  const std::span writes(room, end);
  std::sort(writes.begin(), writes.end(),
            [](Write a, Write b) { return std::tie(a.slot, a.entry) < std::tie(b.slot, b.entry); });

  const auto twice = std::adjacent_find(writes.begin(), writes.end(),
                                        [](Write a, Write b) { return a.slot == b.slot; });
  if (twice != writes.end()) {
    const char* name = batch.save_slots ? "save_slots" : "state_slots";
    check.fail(Name(name, twice[0].entry), " and ", Name(name, twice[1].entry), " are both ",
               twice->slot, ", but a step may write a slot only once");
  }
  if (!batch.save_slots) return;
  for_each_sequence(batch, [&](const Sequence& sequence) {
    if (!sequence.has_state) return;
    const auto write = std::partition_point(writes.begin(), writes.end(),
                                            [&](Write w) { return w.slot < sequence.slot; });
    if (write == writes.end() || write->slot != sequence.slot) return;
    if (write->entry < sequence.first_token || write->entry >= sequence.end_token) {
      check.fail("save_slots[", write->entry, "] and state_slots[", sequence.index, "] are both ",
                 sequence.slot, ", but a sequence may not write a slot that another starts from");
    }
  });
}

void Step::write(const Check& check, const Batch& batch, int threads) const {
  refuse_clashes(check, batch, writes_);
  Header& header = *header_ = {};
  for_each_sequence(batch, [&](const Sequence& sequence) {
    const bool live = sequence.slot != kNoSlot;
    for (std::int32_t token = sequence.first_token; token < sequence.end_token; ++token) {
      saves_[token] = live ? slot_after(batch, sequence, token) : kPadding;
    }
    header.tokens = sequence.end_token;
    if (!live) return;
    requests_[header.requests++] = {.first_token = sequence.first_token,
                                    .end_token = sequence.end_token,
                                    .start_slot = sequence.has_state ? sequence.slot : kNoSlot,
                                    .first_cost = static_cast<std::int32_t>(header.cost)};
    header.live_tokens += sequence.end_token - sequence.first_token;
    header.cost = header.live_tokens + (header.requests * kStateCost);
  });
  const Parts& parts = layer_.parts;
  header.threads = threads;
  header.tasks = std::min(count_tasks(header.cost * parts.count * parts.elements, threads),
                          header.requests * parts.count);
  header.checksum = checksum();
}

// The first job that starts at or after the task's share of the whole cost.
std::int64_t Step::first_job(std::int64_t task) const {
  const std::int64_t start = header_->cost * layer_.parts.count * task / header_->tasks;
  const Request* request =
      std::partition_point(requests_, requests_ + header_->requests,
                           [&](const Request& r) { return r.first_cost < start % header_->cost; });
  return (start / header_->cost * header_->requests) + (request - requests_);
}

std::uint64_t Step::checksum() const {
  Header header = *header_;
  header.checksum = 0;
  return hash(&header) ^ identity_of(layer_.spec, limits_) ^ hash(requests_, header.requests) ^
         hash(saves_, tokens());
}

void Step::verify(const Check& check) const {
  const auto fits = [](std::int64_t count, std::int64_t most) {
    return 0 <= count && count <= most;
  };
  if (!fits(header_->requests, limits_.max_seqs) || !fits(tokens(), limits_.max_tokens) ||
      header_->checksum != checksum()) {
    refuse_stale_scratch(check);
  }
}

}  // namespace octavo::recurrent
