// Bad metadata that only the GPU can see. A kernel skips it and leaves this note in the scratch.
#pragma once

#include <cstdint>

#include "core/check.h"

namespace octavo::cuda {

struct Fault {
  enum Kind : std::int32_t {
    kNone,
    kQueryLen,
    kTooManyTokens,
    kTooFewRows,
    kKvLen,
    kQueryStart,
    kKvStart,
    kRange,
    kParent,
    kTree,
    kPage,
    kIndex,
    kOwnKeys,
    kSharedSlot,
    kStateSlot,
    kSaveSlot,
    kStateClash,
    kNoChain,
  };

  std::int32_t kind = kNone;
  std::int32_t index = 0;   ///< The sequence or the token.
  std::int32_t column = 0;  ///< Of an argument that has rows.
  std::int64_t value = 0;
  std::int64_t bound = 0;  ///< The most that it could have been.
};

/// What every bound step's scratch starts with.
struct Seal {
  std::uint64_t plan;  ///< A hash of the plan that bound it. Under any other, all rows are padding.
  Fault fault;         ///< One of those met since bind.
};

/// Waits for the stream, and throws what the seal in device memory holds, if anything.
void check_seal(const Check& check, const Seal* seal, std::uint64_t plan);

}  // namespace octavo::cuda
