// Mamba2's scan. A state's rows evolve apart, so a band of them stays in L1 through a block of
// tokens. A band has a row for each lane, and gives one vector of the output.
#pragma once

#include "cpu/recurrent/ahead.h"
#include "cpu/recurrent/kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {

// 4 rows share each load of B and C, and their 12 operations hide the latency of their sums.
inline constexpr int kRowsTogether = 4;

template <class Fetcher>
void mamba2_step(const ScanToken& token, Matrix from, int row, int columns, Fetcher ahead) {
  const float* const keys = token.key;
  const float* const queries = token.query;
  const Matrix to = token.state;
  const Vec decay = splat(token.decay);
  const Vec value = load(token.value + row);
  float updates[kLanes];
  store(splat(token.rate) * value, updates);
  Vec outs[kLanes];
  for (int first = 0; first < kLanes; first += kRowsTogether) {
    const float* const source = from.at + ((row + first) * from.stride);
    float* const target = to.at + ((row + first) * to.stride);
    Vec update[kRowsTogether];
    Vec sums[kRowsTogether] = {};
    unroll<kRowsTogether>([&](int i) { update[i] = splat(updates[first + i]); });
    for (std::ptrdiff_t line = 0; line < columns; line += kLineFloats) {
      unroll<kLineVectors>([&](int j) {
        const std::ptrdiff_t column = line + (j * kLanes);
        const Vec key = load(keys + column);
        const Vec query = load(queries + column);
        unroll<kRowsTogether>([&](int i) {
          if (i % kLineVectors == j) ahead.fetch(i);
          Vec state = decay * load(source + (i * from.stride) + column);
          add_product(state, key, update[i]);
          store(state, target + (i * to.stride) + column);
          add_product(sums[i], query, state);
        });
      });
    }
    unroll<kRowsTogether>([&](int i) { outs[first + i] = sums[i]; });
  }
  store(fma(splat(token.skip), value, lane_sums(outs)), token.out + row);
}

[[gnu::flatten]] inline void mamba2(const ScanBlock& block) {
  for (int row = 0; row < block.rows; row += kLanes) {
    Matrix from = block.start;
    for (int t = 0; t < block.count; ++t) {
      const ScanToken& token = block.tokens[t];
      with_ahead(token.ahead, row * block.columns,
                 [&](auto ahead) { mamba2_step(token, from, row, block.columns, ahead); });
      from = token.state;
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
