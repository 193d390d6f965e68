// The runner's sampler on the CPU. A draw depends on its own row of logits alone.
#pragma once

#include <cstdint>
#include <span>

#include "base/context.h"
#include "octavo/tensor.h"

namespace octavo::cpu {

struct Draw {
  std::int64_t row;    ///< Of the logits.
  double temperature;  ///< 0 takes the first of the largest logits.
  double top_p;        ///< Only the likeliest tokens of this mass are drawn; of equals, the first.
  double uniform;      ///< A random number in [0, 1).
};

/// Writes a token for each draw, or -1 if its row's largest logit is not finite.
/// @param logits  [rows, vocabulary], with the last stride 1.
void sample(const Context& context, const View& logits, std::span<const Draw> draws,
            std::span<int> tokens);

}  // namespace octavo::cpu
