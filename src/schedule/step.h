// The start of every bound step's scratch, on any device. A back end lays its own parts out after.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/scratch.h"
#include "schedule/fault.h"
#include "schedule/layer.h"
#include "schedule/visibility.h"

namespace octavo {

/// What stands in the place of a token's slot. A slot itself is 0 or more.
enum NoSlot : std::int32_t {
  kNoSlot = -1,      ///< The token is live, but nothing of it is stored.
  kPadding = -2,     ///< Its sequence is padding.
  kNoPage = -3,      ///< It should be stored, but the table has no page for it.
  kSharedSlot = -4,  ///< The table sends another token to its slot.
};

/// One sequence of a bound step.
struct Sequence {
  Lengths lengths;
  std::int32_t index = 0;  ///< In the batch, and so its row of the table.
  std::int32_t first_token = 0;
  std::int32_t start_slot = kNoSlot;  ///< Of a recurrent layer's state. Without one, that is zeros.
  std::int64_t first_task = 0;        ///< Of a recurrent layer.

  [[nodiscard]] OCTAVO_PORTABLE constexpr std::int32_t end_token() const {
    return first_token + lengths.query_len;
  }
};

struct Totals {
  std::int64_t tasks = 0;
  std::int64_t split_rows = 0;  ///< Rows of attention's output that are merged from partial states.
};

/// The addresses follow from the plan alone, so the host can work them out for any device.
struct Step {
  struct Header {
    std::uint64_t seal = 0;  ///< By which a back end knows that the scratch holds this plan's step.
    Fault fault = {};        ///< One that waits to be thrown.
    std::int32_t sequences = 0;
    std::int32_t tokens = 0;
    Totals totals = {};
    std::int64_t cohorts = 0;  ///< Of attention.
    std::int32_t workers = 0;
    std::int32_t tasks_taken = 0;  ///< On a GPU, beyond each worker's first. A run leaves it at 0.
  };

  /// It does not touch `scratch`. If that is null, so is every part, and only bytes() counts.
  Step(const StepPlan& plan, std::byte* scratch)
      : carver(scratch),
        paging(plan.paging()),
        num_blocks(static_cast<std::int32_t>(plan.limits.num_blocks)),
        max_tokens(static_cast<std::int32_t>(plan.limits.max_tokens)),
        max_kv_len(static_cast<std::int32_t>(plan.limits.max_kv_len)),
        header(carver.take<Header>(1)),
        sequences(carver.take<Sequence>(plan.limits.max_seqs)),
        marks(carver.take<Mark>(paged() ? max_tokens : 0)),
        slots(carver.take<std::int64_t>(max_tokens)) {}

  [[nodiscard]] std::size_t bytes() const { return carver.bytes(); }
  [[nodiscard]] OCTAVO_PORTABLE bool paged() const { return paging.block_size > 0; }

  /// The mask rules of a sequence. With lists, a token sees all `list_length` keys of its own.
  [[nodiscard]] OCTAVO_PORTABLE Visibility visibility(const Sequence& sequence,
                                                      std::int64_t list_length = 0) const {
    const Lengths list{.query_len = sequence.lengths.query_len,
                       .kv_len = static_cast<std::int32_t>(list_length)};
    return {.variant = paging.variant,
            .lengths = paging.listed ? list : sequence.lengths,
            .marks = marks + sequence.first_token,
            .shard = paging.listed ? Shard{} : paging.shard};
  }

  /// As the scheduler must take them: each list is as long as it can be.
  [[nodiscard]] OCTAVO_PORTABLE Visibility visibility(const Sequence& sequence,
                                                      const Listing& listing) const {
    return visibility(sequence, listing.most_keys(sequence.lengths.kv_len));
  }

  Carver carver;
  Paging paging;
  std::int32_t num_blocks;
  std::int32_t max_tokens;
  std::int32_t max_kv_len;

  Header* header;
  Sequence* sequences;  ///< In order. A back end may leave padding in, with no queries.
  Mark* marks;          ///< For each token of a paged layer.
  std::int64_t* slots;  ///< For each token: where its key goes, or the state after it.
};

/// The last of `sequences` whose `start`, which never falls, is at or before `index`.
template <class Sequences, class Start>
const auto& owner_of(const Sequences& sequences, Start start, std::int64_t index) {
  const auto starts_by = [&](const auto& sequence) { return sequence.*start <= index; };
  return *(std::partition_point(sequences.begin(), sequences.end(), starts_by) - 1);
}

}  // namespace octavo
