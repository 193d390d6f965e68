// A bad value in a step's metadata. The host throws it at once. A GPU skips what it concerns, and
// leaves it in the scratch for check() to throw.
#pragma once

#include <cstdint>

#include "base/check.h"

namespace octavo {

struct Fault {
  enum Kind : std::int32_t {
    kNone,
    // What the batch reader finds.
    kQueryLen,
    kTooManyTokens,
    kKvLen,
    kNarrowTable,
    kQueryStart,
    kKvStart,
    kRange,
    kFewParents,
    kParent,
    kTree,
    kPage,
    kStateSlot,
    kFewSaveSlots,
    kSaveSlot,
    kNoChain,
    // What a GPU finds later. The host has other ways to find these, and says more about them.
    kTooFewRows,
    kIndex,
    kHeadIndex,  ///< Its column is `kv_head * kMaxTopk + column`.
    kExtraIndex,
    kWindowPage,
    kCompressedPage,
    kOwnKeys,
    kSharedSlot,
    kStateClash,
  };

  std::int32_t kind = kNone;
  std::int32_t index = 0;  ///< The sequence or the token.
  std::int64_t value = 0;
  std::int64_t bound = 0;   ///< The limit that the value breaks.
  std::int64_t column = 0;  ///< Of an argument that has rows.
};

/// @param was_skipped  Whether a GPU went on without what the fault concerns.
[[noreturn]] void throw_fault(const Check& check, const Fault& fault, bool was_skipped = false);

[[noreturn]] void refuse_stale_scratch(const Check& check);

}  // namespace octavo
