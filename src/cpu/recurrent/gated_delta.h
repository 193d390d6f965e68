// The gated delta rule. A state's columns evolve apart, so a strip of them stays in L1 through a
// block of tokens. Every sum runs down the rows in order, whichever loop computes it.
#pragma once

#include "cpu/recurrent/ahead.h"
#include "cpu/recurrent/kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {

inline constexpr int kStripVectors = kLineVectors > 2 ? kLineVectors : 2;
inline constexpr int kStripColumns = kStripVectors * kLanes;

// `token.out = S^T k`, over kVectors vectors from `column`.
template <int kVectors>
void recall(const ScanBlock& block, int column) {
  const ScanToken& token = block.tokens[0];
  const float* from = block.start.at + column;
  Vec sums[kVectors] = {};
  for (int i = 0; i < block.rows; ++i, from += block.start.stride) {
    const Vec key = splat(token.key[i]);
    unroll<kVectors>([&](int j) { add_product(sums[j], key, load(from + (j * kLanes))); });
  }
  unroll<kVectors>([&](int j) { store(sums[j], token.out + column + (j * kLanes)); });
}

// Steps a strip through one token, whose `out` holds S^T k on entry. Unless it is the last, the
// same sweep leaves that product for the next token.
template <bool kLast, class Fetcher>
void delta_step(const ScanToken& token, Matrix from, int rows, int column, Fetcher ahead) {
  const ScanToken& next = (&token)[kLast ? 0 : 1];
  const float* const keys = token.key;
  const float* const queries = token.query;
  const float* const next_keys = next.key;
  const Vec decay = splat(token.decay);
  Vec update[kStripVectors];
  Vec outs[kStripVectors] = {};
  Vec recalled[kStripVectors] = {};
  unroll<kStripVectors>([&](int j) {
    const int at = column + (j * kLanes);
    update[j] = splat(token.rate) * fma(-decay, load(token.out + at), load(token.value + at));
  });
  Matrix to = token.state;
  from.at += column;
  to.at += column;
  for (std::ptrdiff_t i = 0; i < rows; ++i, from.at += from.stride, to.at += to.stride) {
    unroll<kStripVectors / kLineVectors>([&](int line) { ahead.fetch(line); });
    const Vec key = splat(keys[i]);
    const Vec query = splat(queries[i]);
    const Vec next_key = splat(next_keys[i]);
    unroll<kStripVectors>([&](int j) {
      Vec state = decay * load(from.at + (j * kLanes));
      add_product(state, key, update[j]);
      store(state, to.at + (j * kLanes));
      add_product(outs[j], query, state);
      if constexpr (!kLast) add_product(recalled[j], next_key, state);
    });
  }
  unroll<kStripVectors>([&](int j) {
    store(outs[j], token.out + column + (j * kLanes));
    if constexpr (!kLast) store(recalled[j], next.out + column + (j * kLanes));
  });
}

[[gnu::flatten]] inline void gated_delta(const ScanBlock& block) {
  constexpr int kWide = 8;
  int column = 0;
  for (; column + (kWide * kLanes) <= block.columns; column += kWide * kLanes) {
    recall<kWide>(block, column);
  }
  for (; column < block.columns; column += kStripColumns) recall<kStripVectors>(block, column);

  for (column = 0; column < block.columns; column += kStripColumns) {
    Matrix from = block.start;
    for (int t = 0; t < block.count; ++t) {
      const ScanToken& token = block.tokens[t];
      with_ahead(token.ahead, column * block.rows, [&](auto ahead) {
        if (t + 1 == block.count) return delta_step<true>(token, from, block.rows, column, ahead);
        delta_step<false>(token, from, block.rows, column, ahead);
      });
      from = token.state;
    }
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
