// A bound step of any recurrent layer, as it lies in the caller's scratch, and its schedule.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/check.h"
#include "octavo/recurrent.h"

namespace octavo::recurrent {

inline constexpr std::int32_t kNoSlot = -1;

/// How a back end cuts a state into parts that evolve apart: heads, or blocks of channels.
struct Parts {
  std::int64_t count;
  std::int64_t elements;        ///< In each.
  std::size_t workspace_bytes;  ///< For each thread.
};

/// A spec's kind and fields.
using Facts = std::array<std::int64_t, 7>;

/// A hash that tells a plan from any other.
std::uint64_t identity_of(const Facts& spec, const RecurrentLimits& limits);

/// What a step knows of its layer.
struct Layer {
  Facts spec;
  Parts parts;
};

/// A live sequence.
struct Request {
  std::int32_t first_token;
  std::int32_t end_token;
  std::int32_t start_slot;  ///< Or kNoSlot, to start from zeros.
  std::int32_t first_cost;  ///< The cost of the requests before it.
};

/// One part of one request's state, through all of its tokens: the least that a thread takes.
struct Job {
  std::int64_t part;
  Request request;
};

/// The jobs are numbered part by part. A task is a run of them, and tasks cost about the same.
struct Task {
  std::int64_t first_job;
  std::int64_t end_job;

  /// The job that comes next, for prefetching; after the last, the same again.
  [[nodiscard]] std::int64_t after(std::int64_t job) const {
    return std::min(job + 1, end_job - 1);
  }
};

/// A slot that is written, and the entry of save_slots, or else of state_slots, that says so.
struct Write {
  std::int32_t slot;
  std::int32_t entry;
};

/// Sequences run in any order, so a slot that is written must belong to one of them alone.
/// @param room  For as many writes as the batch, which has been validated, has tokens.
void refuse_clashes(const Check& check, const Batch& batch, Write* room);

/// Scratch holds, in order: the header, the requests, each token's slot, room to sort those, and
/// each thread's workspace. Only the first three outlast a call.
class Step {
 public:
  /// Lays the parts out over `scratch` without touching it. It may be null, to ask for bytes().
  Step(const Layer& layer, const RecurrentLimits& limits, std::byte* scratch);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Schedules a batch that has been validated. If its slots clash, the old step stays.
  void write(const Check& check, const Batch& batch, int threads) const;

  /// Checks that the scratch still holds what write() left there for this layer and these limits.
  void verify(const Check& check) const;

  [[nodiscard]] std::int64_t tokens() const { return header_->tokens; }
  [[nodiscard]] std::int64_t live_tokens() const { return header_->live_tokens; }
  [[nodiscard]] bool is_live(std::int64_t token) const {
    return token < tokens() && saves_[token] != kPadding;
  }
  /// Where the state after a live token goes, or kNoSlot.
  [[nodiscard]] std::int32_t save_slot(std::int64_t token) const { return saves_[token]; }

  [[nodiscard]] int threads() const { return static_cast<int>(header_->threads); }
  [[nodiscard]] std::int64_t tasks() const { return header_->tasks; }
  [[nodiscard]] Task task(std::int64_t index) const {
    return {.first_job = first_job(index), .end_job = first_job(index + 1)};
  }
  [[nodiscard]] Job job(std::int64_t index) const {
    return {.part = index / header_->requests, .request = requests_[index % header_->requests]};
  }
  [[nodiscard]] std::byte* workspace(int thread) const {
    return workspaces_ + (thread * workspace_stride_);
  }

 private:
  static constexpr std::int32_t kPadding = -2;

  struct Header {
    std::int64_t requests;
    std::int64_t tokens;
    std::int64_t live_tokens;
    std::int64_t cost;  // Of one part of every request.
    std::int64_t threads;
    std::int64_t tasks;
    std::uint64_t checksum;
  };

  [[nodiscard]] std::int64_t first_job(std::int64_t task) const;
  [[nodiscard]] std::uint64_t checksum() const;

  Layer layer_;
  RecurrentLimits limits_;
  std::size_t workspace_stride_;
  std::size_t bytes_;
  Header* header_;
  Request* requests_;
  std::int32_t* saves_;
  Write* writes_;
  std::byte* workspaces_;
};

}  // namespace octavo::recurrent
