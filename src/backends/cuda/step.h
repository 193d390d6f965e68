// A bound step, as it lies in the caller's scratch on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/claims.h"
#include "backends/cuda/tuning.h"
#include "schedule/backend.h"
#include "schedule/scheduler.h"
#include "schedule/step.h"

namespace octavo::cuda {

/// A row's softmax denominator is `sum * e^max`. A sum of 0 means that it saw no key.
struct alignas(8) Normalizer {
  float max;
  float sum;
};

/// What a step of any layer has on a GPU. Sequences keep their places: padding has no queries.
struct DeviceStep : Step {
  explicit DeviceStep(const BoundStep& step);

  Tuning tuning;
  std::uint64_t seal;  ///< A hash of the plan. If the header has another, all rows are padding.
  std::int32_t workers;
  std::int32_t* owners;  ///< Each token's sequence, or -1 if that is padding.
  std::int64_t columns;  ///< Of `pages`.
  std::int32_t* pages;   ///< The entries of the table that are needed, or -1 for a bad one.
  Claims claims;         ///< For bind alone.
};

struct Task;

struct AttentionStep : DeviceStep {
  explicit AttentionStep(const BoundStep& step);

  AttentionLayer spec;
  Policy policy;
  Schedule schedule;  ///< Sequence i is member i and cohort i.
  /// One for each worker. The parts after this do not outlast a call.
  Task* first_tasks;
  std::int64_t list_room;
  /// [max_tokens, kv_heads, list_room]: the slots of the keys that a token sees.
  std::int32_t* lists;
  std::int32_t* list_lengths;
  /// For an integer cache: [max_tokens, q_heads, head_dim] of bfloat16.
  std::uint16_t* rotated_queries;
  Normalizer* partial_normalizers;  ///< Row by row, and then by run.
  float* partial_values;
  /// Each thread of a worker has a stack of `depth` results that wait to be folded.
  std::int32_t depth;
  std::int32_t state_floats;
  float* workspaces;
};

struct RecurrentStep : DeviceStep {
  /// Tokens of one live sequence, which a block takes in order. The header's tasks count these.
  struct alignas(16) Piece {
    static constexpr std::int32_t kContinued = -2;

    std::int32_t first_token;
    std::int32_t end_token;
    std::int32_t start_slot;  ///< kNoSlot to start from zeros; kContinued after the first piece.
    std::int32_t overwriter;  ///< The token that saves to the slot that its sequence reads, or -1.
  };

  /// What bind finds out about a sequence.
  struct Writer {
    std::int32_t overwriter = -1;
    bool clashes = false;
  };

  explicit RecurrentStep(const BoundStep& step);

  /// Where the state after a live token goes, or kNoSlot.
  [[nodiscard]] OCTAVO_PORTABLE std::int32_t save_slot(int token) const {
    return static_cast<std::int32_t>(slots[token]);
  }

  std::int32_t piece_tokens;
  std::int32_t max_pieces;
  Piece* pieces;
  Writer* writers;
};

}  // namespace octavo::cuda
