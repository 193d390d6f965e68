// One block checks a recurrent layer's batch and writes its step. A bad sequence becomes padding.

#include <algorithm>
#include <cstdint>

#include "core/access.h"
#include "core/arithmetic.h"
#include "cuda/kernels/claims.h"
#include "cuda/kernels/team.h"
#include "cuda/recurrent.h"

namespace octavo::cuda {
namespace {

using Step = RecurrentStep;

class RecurrentBind : public TeamBody<RecurrentBindArguments, 256> {
 public:
  OCTAVO_DEVICE static void run(const Arguments& in) {
    const RecurrentBind bind(in);
    Step::Header& header = *in.step.header;
    Threads::for_each(
        1, [&](std::int64_t) { header = {.seal = {.plan = in.step.plan, .fault = {}}}; });
    const std::int32_t tokens = bind.read_sequences();
    if (!bind.covers(in.save_slots, tokens) || !bind.covers(in.parents, tokens)) return;
    bind.read_tokens(tokens);
    bind.find_clashes(tokens);
    const std::int32_t pieces = bind.write_pieces(tokens);
    if (ptx::thread_index() == 0) {
      header.tokens = tokens;
      header.pieces = pieces;
    }
  }

 private:
  // Past this many tokens, a sequence takes far longer than moving its state does.
  static constexpr int kLongTokens = 16;

  OCTAVO_DEVICE explicit RecurrentBind(const Arguments& in) : in_(in), step_(in.step) {}

  OCTAVO_DEVICE void fault(Fault::Kind kind, std::int64_t index, std::int64_t value,
                           std::int64_t bound = 0) const {
    report(
        &step_.header->seal,
        {.kind = kind, .index = static_cast<std::int32_t>(index), .value = value, .bound = bound});
  }

  OCTAVO_DEVICE static std::int32_t length(const Step::Sequence& sequence) {
    return sequence.whole.end_token - sequence.whole.first_token;
  }

  OCTAVO_DEVICE static bool is_valid(const Step::Sequence& sequence) {
    return sequence.slot >= 0 && !sequence.faulty;
  }

  // Nobody knows where the tokens after a bad length lie, so it counts as too many.
  [[nodiscard]] OCTAVO_DEVICE std::int64_t query_len(std::int64_t i) const {
    const std::int64_t given = integer_at(in_.query_lens, i);
    if (given >= 0 && given <= step_.max_tokens) return given;
    fault(Fault::kQueryLen, i, given, step_.max_tokens);
    return step_.max_tokens + 1;
  }

  // Returns the step's tokens. A sequence past the plan's limit has none.
  [[nodiscard]] OCTAVO_DEVICE std::int32_t read_sequences() const {
    const auto read = [&](std::int64_t i, std::int64_t first) {
      std::int64_t end = first + query_len(i);
      if (end > step_.max_tokens) {
        if (first <= step_.max_tokens) fault(Fault::kTooManyTokens, i, end, step_.max_tokens);
        first = end = step_.max_tokens;
      }
      std::int64_t slot = end > first ? integer_at(in_.state_slots, i) : Step::kNoSlot;
      if (slot >= step_.num_slots) fault(Fault::kStateSlot, i, slot, step_.num_slots - 1);
      if (slot < 0 || slot >= step_.num_slots) slot = Step::kNoSlot;
      const bool has_state =
          in_.has_state.rank != 0 ? integer_at(in_.has_state, i) != 0 : in_.all_have_state;
      step_.sequences[i] = {
          .whole = {.first_token = static_cast<std::int32_t>(first),
                    .end_token = static_cast<std::int32_t>(end),
                    .start_slot = has_state ? static_cast<std::int32_t>(slot) : Step::kNoSlot,
                    .overwriter = -1},
          .slot = static_cast<std::int32_t>(slot)};
    };
    Threads::scan(in_.num_seqs, [&](std::int64_t i) { return query_len(i); }, read);
    return Threads::sum(in_.num_seqs, [&](std::int64_t i) { return length(step_.sequences[i]); });
  }

  // Whether an array is absent, or has an entry for each live token.
  [[nodiscard]] OCTAVO_DEVICE bool covers(const View& entries, std::int32_t tokens) const {
    if (entries.rank == 0 || entries.shape[0] >= tokens) return true;
    const int past = Threads::sum(in_.num_seqs, [&](std::int64_t i) -> int {
      return is_valid(step_.sequences[i]) && step_.sequences[i].whole.end_token > entries.shape[0];
    });
    if (past != 0) fault(Fault::kTooFewRows, 0, tokens, entries.shape[0]);
    return past == 0;
  }

  [[nodiscard]] OCTAVO_DEVICE std::int32_t find_owner(std::int64_t token) const {
    std::int32_t low = 0;
    for (std::int32_t high = in_.num_seqs - 1; low < high;) {
      const std::int32_t middle = (low + high) / 2;
      if (step_.sequences[middle].whole.end_token > token) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  OCTAVO_DEVICE void read_tokens(std::int32_t tokens) const {
    Threads::for_each(tokens, [&](std::int64_t token) {
      Step::Sequence& sequence = step_.sequences[step_.owners[token] = find_owner(token)];
      if (sequence.slot < 0) return;
      std::int64_t save = token + 1 == sequence.whole.end_token ? sequence.slot : Step::kNoSlot;
      if (in_.save_slots.rank != 0) save = integer_at(in_.save_slots, token);
      step_.saves[token] = save < 0 ? Step::kNoSlot : static_cast<std::int32_t>(save);
      if (save >= step_.num_slots) {
        fault(Fault::kSaveSlot, token, save, step_.num_slots - 1);
        sequence.faulty = true;
      }
      const std::int64_t before = token - sequence.whole.first_token - 1;
      if (in_.parents.rank != 0 && integer_at(in_.parents, token) != before) {
        fault(Fault::kNoChain, token, integer_at(in_.parents, token), before);
        sequence.faulty = true;
      }
    });
  }

  // Skips each sequence that writes a slot which is written twice, or which another starts from.
  OCTAVO_DEVICE void find_clashes(std::int32_t tokens) const {
    const ClaimTable writes(Threads{}, step_.claims, std::min(tokens, step_.num_slots));
    const auto for_each_write = [&](const auto& body) {
      Threads::for_each(tokens, [&](std::int64_t token) {
        const std::int32_t owner = step_.owners[token];
        if (is_valid(step_.sequences[owner]) && step_.saves[token] >= 0)
          body(static_cast<std::int32_t>(token), owner, step_.saves[token]);
      });
    };
    const auto skip = [&](std::int32_t writer, std::int32_t slot) {
      fault(Fault::kStateClash, writer, slot);
      step_.sequences[writer].clashes = true;
    };
    for_each_write([&](std::int32_t /*token*/, std::int32_t owner, std::int32_t slot) {
      writes.claim(slot, owner);
    });
    for_each_write([&](std::int32_t token, std::int32_t owner, std::int32_t slot) {
      Step::Piece& whole = step_.sequences[owner].whole;
      if (writes[slot].count > 1) return skip(owner, slot);
      if (slot == whole.start_slot) whole.overwriter = token;
    });
    Threads::for_each(in_.num_seqs, [&](std::int64_t i) {
      const std::int32_t slot = step_.sequences[i].whole.start_slot;
      if (!is_valid(step_.sequences[i]) || slot < 0) return;
      const Claims::Entry write = writes[slot];
      if (write.count != 0 && write.last != i) skip(write.last, slot);
    });
  }

  // Blocks take the jobs in turn. With the long sequences first, each gets its share of those.
  [[nodiscard]] OCTAVO_DEVICE std::int32_t write_pieces(std::int32_t tokens) const {
    const auto is_live = [](const Step::Sequence& one) { return is_valid(one) && !one.clashes; };
    const auto number = [&](bool long_ones, std::int32_t first) {
      const auto pieces = [&](std::int64_t i) {
        const Step::Sequence& sequence = step_.sequences[i];
        const bool chosen = is_live(sequence) && (length(sequence) > kLongTokens) == long_ones;
        return chosen ? ceil_div(length(sequence), step_.piece_tokens) : 0;
      };
      return first + Threads::scan(in_.num_seqs, pieces, [&](std::int64_t i, std::int32_t before) {
               if (pieces(i) != 0) step_.sequences[i].first_piece = first + before;
             });
    };
    const std::int32_t count = number(false, number(true, 0));
    Threads::for_each(tokens, [&](std::int64_t token) {
      const Step::Sequence& sequence = step_.sequences[step_.owners[token]];
      const auto offset = static_cast<std::int32_t>(token - sequence.whole.first_token);
      if (!is_live(sequence)) {
        step_.saves[token] = Step::kPadding;
      } else if (offset % step_.piece_tokens == 0) {
        Step::Piece piece = sequence.whole;
        piece.first_token += offset;
        piece.end_token = std::min(piece.end_token, piece.first_token + step_.piece_tokens);
        if (offset != 0) piece.start_slot = Step::kContinued;
        step_.pieces[sequence.first_piece + (offset / step_.piece_tokens)] = piece;
      }
    });
    return count;
  }

  const Arguments& in_;
  const Step& step_;
};

}  // namespace

Kernel kernel_for(const RecurrentBindArguments& /*arguments*/) {
  return kernel_of<RecurrentBind>();
}

}  // namespace octavo::cuda
