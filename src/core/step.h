// A bound step, as it lies in the caller's scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/check.h"
#include "core/layer_spec.h"
#include "core/scheduler.h"
#include "octavo/batch.h"
#include "octavo/limits.h"

namespace octavo {

/// What core needs to know about the back end that will run a step.
struct Backend {
  TileShape (*tile_shape)(const LayerSpec& spec, std::int32_t query_len) = nullptr;
  std::size_t workspace_bytes = 0;  ///< For each thread.
  std::size_t shared_bytes = 0;     ///< For results that pass from one task to another.
  Policy policy;
};

/// A hash of all in a plan that its bound steps depend on.
std::uint64_t hash_of_plan(const LayerSpec& spec, const Limits& limits);

/// Scratch holds, in order: the header, the requests, the tokens' marks, the write slots, room to
/// sort those, the shared bytes, and each thread's workspace. Only the first four outlast a call.
class Step {
 public:
  /// Lays the parts out over `scratch`, which has bytes(), without touching it.
  Step(const LayerSpec& spec, const Limits& limits, const Backend& backend, std::byte* scratch);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  /// Schedules a batch that has been validated.
  void write(const Batch& batch, int threads, bool split) const;

  /// Checks that the scratch still holds what write() left there for this plan and table.
  void verify(const Check& check, const View& table) const;

  /// The slot of each token. Checks that each has one of its own, and that the table still says so.
  [[nodiscard]] View slots(const Check& check, const View& table) const;

  [[nodiscard]] std::span<const Request> requests() const;
  /// In a sparse step, a token sees all of its list, which is taken to be full.
  [[nodiscard]] Visibility visibility(const Request& request) const;
  [[nodiscard]] std::int64_t tokens() const { return header_->tokens; }
  [[nodiscard]] int threads() const { return static_cast<int>(header_->threads); }
  [[nodiscard]] Totals totals() const { return header_->totals; }
  [[nodiscard]] std::span<std::byte> shared() const { return {shared_, backend_.shared_bytes}; }
  [[nodiscard]] std::byte* workspace(int thread) const {
    return workspaces_ + (thread * backend_.workspace_bytes);
  }

 private:
  struct Header {
    std::int64_t requests;
    std::int64_t tokens;
    std::int64_t threads;
    Totals totals;
    std::int64_t shared_slot;  // One that two tokens would be written to, or -1.
    std::uint64_t checksum;
  };

  template <class Body>
  void for_each_slot(const View& table, const Body& body) const;
  [[nodiscard]] std::int64_t write_slots(const View& table) const;
  [[nodiscard]] std::uint64_t checksum(const View& table) const;

  const LayerSpec& spec_;
  const Limits& limits_;
  Backend backend_;
  Header* header_;
  Request* requests_;
  Mark* marks_;
  std::int64_t* slots_;
  std::byte* shared_;
  std::byte* workspaces_;
  std::size_t bytes_;
};

}  // namespace octavo
