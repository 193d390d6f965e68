// The checks of sparse attention's options and arrays, which attention and MLA share.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/step_call.h"

namespace octavo {

/// The names of a list's array, and of the spec's bound on its width.
struct ListNames {
  const char* array;
  const char* topk;
};

inline constexpr ListNames kOwnList{"indices", "topk"};
inline constexpr ListNames kExtraList{"extra_indices", "extra_topk"};

/// The topk of a one-call function's spec: the width of `indices`, if there are any.
std::optional<std::int64_t> topk_of(const Check& check, ListNames names,
                                    const std::optional<View>& indices);

/// Checks that `indices` is given just if the spec has a `topk`, and its shape. Returns it, or a
/// view of rank 0. Back ends check the entries.
View checked_indices(const StepCall& call, ListNames names, const std::optional<View>& indices,
                     std::int64_t topk);

}  // namespace octavo
