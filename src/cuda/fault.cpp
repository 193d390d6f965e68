#include "cuda/fault.h"

#include "core/scratch.h"
#include "cuda/runtime.h"
#include "octavo/limits.h"

namespace octavo::cuda {
namespace {

void throw_fault(const Check& check, const Fault& fault) {
  const auto [kind, index, column, value, bound] = fault;
  const char* const skipped = "; that sequence was treated as padding";
  const char* const ended = "; that sequence and all later ones were treated as padding";
  const auto out_of_range = [&](const char* name, const char* limit) {
    check.fail(Name(name, fault.index), " is ", fault.value, ", but must be from 0 to ",
               fault.bound, limit, skipped);
  };
  const auto past_the_pool = [&](const char* name) {
    check.fail(Name(name, fault.index), " is ", fault.value, ", but must be below num_slots, ",
               fault.bound + 1, skipped);
  };
  switch (static_cast<Fault::Kind>(kind)) {
    case Fault::kNone:
      return;
    case Fault::kQueryLen:
      check.fail(Name("query_lens", index), " is ", value, ", but must be from 0 to ", bound,
                 ", the plan's max_tokens", ended);
    case Fault::kTooManyTokens:
      check.fail("sum(query_lens) is ", value, " at sequence ", index, ", but must be at most ",
                 bound, ", the plan's max_tokens", ended);
    case Fault::kTooFewRows:
      check.fail("sum(query_lens) is ", value, ", but an array of tokens has only ", bound,
                 " rows; the whole step was treated as padding");
    case Fault::kKvLen:
      return out_of_range("kv_lens", ", by the plan's max_kv_len and the width of block_table");
    case Fault::kQueryStart:
      return out_of_range("q_starts", "");
    case Fault::kKvStart:
      return out_of_range("kv_starts", "");
    case Fault::kRange:
      check.fail("ranges[", index, "][", column, "] starts at ", value,
                 ", but a range must start after the one before, and end between its start and ",
                 kMaxKvLen - 1, skipped);
    case Fault::kParent:
      check.fail(Name("parents", index), " is ", value,
                 ", but must be -1 for a sequence's first token, and else an earlier one", skipped);
    case Fault::kTree:
      check.fail("parents makes sequence ", index, " a tree of ", value,
                 " tokens, but a tree must be causal, have a key and a parent for each token, and ",
                 "at most ", kMaxTreeNodes, " tokens", skipped);
    case Fault::kPage:
      check.fail("block_table[", index, "][", column, "] is ", value,
                 ", but a page that a query sees must be at least 0 and below num_blocks, ",
                 bound + 1, skipped);
    case Fault::kIndex:
      check.fail("indices[", index, "][", column, "] is ", value,
                 ", but must be below its kv_len, ", bound + 1,
                 ", and lie in a page below num_blocks; that token saw no key");
    case Fault::kOwnKeys:
      check.fail("token ", index, " was not appended: kv_lens must count the step's own tokens, ",
                 "and block_table must have a page below num_blocks for each");
    case Fault::kSharedSlot:
      check.fail("token ", index, " was not appended: block_table sends another token to the same ",
                 "row of the same page, but each needs a slot of its own");
    case Fault::kStateSlot:
      return past_the_pool("state_slots");
    case Fault::kSaveSlot:
      return past_the_pool("save_slots");
    case Fault::kStateClash:
      check.fail("sequence ", index, " writes slot ", value, ", but a step may write a slot only ",
                 "once, and none that another sequence starts from", skipped);
    case Fault::kNoChain:
      check.fail(Name("parents", index), " is ", value, ", but must be ", bound,
                 ": a recurrent layer takes chains of tokens, not trees", skipped);
  }
}

}  // namespace

void check_seal(const Check& check, const Seal* seal, std::uint64_t plan) {
  Seal found{};
  Queue(check).download(&found, seal, sizeof found);
  if (found.plan != plan) refuse_stale_scratch(check);
  throw_fault(check, found.fault);
}

}  // namespace octavo::cuda
