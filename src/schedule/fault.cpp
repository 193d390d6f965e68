#include "schedule/fault.h"

#include <sstream>
#include <string>

#include "octavo/limits.h"

namespace octavo {
namespace {

std::string text(const auto&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// `most` is Octavo's own limit, and the fault's bound may be a lower one of the plan's.
std::string out_of_range(Name name, const Fault& fault, std::int64_t most,
                         const char* source = "") {
  const bool by_plan = fault.value >= 0 && fault.value <= most;
  return text(name, " is ", fault.value, ", but must be from 0 to ", by_plan ? fault.bound : most,
              by_plan ? source : "");
}

std::string message_of(const Fault& fault) {
  const auto [kind, index, value, bound, column] = fault;
  switch (static_cast<Fault::Kind>(kind)) {
    case Fault::kNone:
      break;
    case Fault::kQueryLen:
      return out_of_range({"query_lens", index}, fault, kMaxTokens);
    case Fault::kTooManyTokens:
      return out_of_range("sum(query_lens)", fault, kMaxTokens, ", the plan's max_tokens");
    case Fault::kKvLen:
      return out_of_range({"kv_lens", index}, fault, kMaxKvLen, ", the plan's max_kv_len");
    case Fault::kNarrowTable:  // A shard or a compressed cache has fewer keys than tokens.
      return text(Name("kv_lens", index), " is ", value, ", but a row of block_table holds only ",
                  bound, " pages of ", column, " keys");
    case Fault::kQueryStart:
    case Fault::kKvStart:
      return out_of_range({kind == Fault::kKvStart ? "kv_starts" : "q_starts", index}, fault,
                          kMaxKvLen);
    case Fault::kRange:
      return text("ranges[", index, "][", column, "] is (", value, ", ", bound,
                  "), but a range must start at 0 or later, after the one before, and end between "
                  "its start and ",
                  kMaxKvLen - 1);
    case Fault::kFewParents:
    case Fault::kFewSaveSlots:
      return text(kind == Fault::kFewParents ? "parents" : "save_slots", " has ", value,
                  " entries, but needs one for each live token");
    case Fault::kParent:
      return text(Name("parents", index), " is ", value, ", but must be ",
                  bound < 0 ? "-1, as a sequence's first token is its root"
                            : text("from 0 to ", bound,
                                   ", an earlier token, counted from the first of its sequence"));
    case Fault::kTree:
      return text("parents makes sequence ", index, " a tree of ", value, " tokens over ", bound,
                  " keys, but a tree must be causal, have a key for each token, and at most ",
                  kMaxTreeNodes, " tokens");
    case Fault::kPage:
      return text("block_table[", index, "][", column, "] is ", value,
                  ", but a page that the step uses must be at least 0 and below num_blocks, ",
                  bound);
    case Fault::kStateSlot:
    case Fault::kSaveSlot:
      return text(Name(kind == Fault::kSaveSlot ? "save_slots" : "state_slots", index), " is ",
                  value, ", but must be below the number of slots, ", bound, "; use -1 for none");
    case Fault::kNoChain:
      return text(Name("parents", index), " is ", value, ", but must be ", bound,
                  ": a recurrent layer takes chains of tokens, not trees");
    case Fault::kTooFewRows:
      return text("sum(query_lens) is ", value, ", but an array of tokens has only ", bound,
                  " rows; the whole step was treated as padding");
    case Fault::kIndex:
    case Fault::kHeadIndex:
    case Fault::kExtraIndex:
      return text(Name(kind == Fault::kExtraIndex ? "extra_indices" : "indices", index),
                  kind == Fault::kHeadIndex ? text("[", column / kMaxTopk, "]") : "", "[",
                  column % kMaxTopk, "] is ", value, ", but must be below ", bound,
                  ", the keys or blocks of its sequence, and lie in a page below num_blocks; that "
                  "token saw no key");
    case Fault::kWindowPage:
    case Fault::kCompressedPage:
      return text("token ", index, " sees key ", value, ", but ",
                  kind == Fault::kWindowPage ? "block_table" : "extra_block_table",
                  " has no page below num_blocks for it; that token saw no key");
    case Fault::kOwnKeys:
      return text("token ", index, " was not appended: kv_lens must count the step's own tokens, ",
                  "and block_table must have a page below num_blocks for each");
    case Fault::kSharedSlot:
      return text("token ", index,
                  " was not appended: block_table sends another token to the same ",
                  "row of the same page, but each needs a slot of its own");
    case Fault::kStateClash:
      return text("sequence ", index, " writes slot ", value, ", but a step may write a slot only ",
                  "once, and none that another sequence starts from; it was treated as padding");
  }
  return "scratch was overwritten";
}

}  // namespace

void throw_fault(const Check& check, const Fault& fault, bool was_skipped) {
  const char* outcome = "";
  if (was_skipped && fault.kind < Fault::kTooFewRows) {
    outcome = fault.kind <= Fault::kTooManyTokens
                  ? "; the sequences from there on were treated as padding"
                  : "; that sequence was treated as padding";
  }
  check.fail(message_of(fault), outcome);
}

void refuse_stale_scratch(const Check& check) {
  check.fail(
      "scratch no longer holds this binding: it was overwritten, or bound with another plan or "
      "block_table; give each plan its own scratch, and use the binding that its latest bind "
      "returned");
}

}  // namespace octavo
