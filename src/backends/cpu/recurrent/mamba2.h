// Mamba2's scan. A state's rows evolve apart, so a strip of four stays in L1 through a block of
// tokens. They share each load of B and C, and their 12 operations hide the latency of their sums.
#pragma once

#include "backends/cpu/recurrent/ahead.h"
#include "backends/cpu/recurrent/quarters.h"

namespace octavo::cpu::OCTAVO_TARGET {

// Steps four rows that lie `apart`. Their outputs hold dt x before, and H C afterwards.
inline void mamba2_step(const ScanToken& token, const Quarters from, const Quarters to,
                        std::ptrdiff_t row, std::ptrdiff_t apart, std::ptrdiff_t columns) {
  const float* const keys = token.key;
  const float* const queries = token.query;
  float* const out = token.out + row;
  const Vec decay = splat(token.decay);
  const Splats updates(out, apart);
  Vec sums[kLanes] = {};
  for (std::ptrdiff_t column = 0; column < columns; column += kLanes) {
    const Vec key = load(keys + column);
    const Vec query = load(queries + column);
    Vec state[kQuarters];
    unroll<kQuarters>([&](int i) { state[i] = decay * load(from[i] + column); });
    unroll<kQuarters>([&](int i) {
      add_product(state[i], key, updates[i]);
      store(state[i], to[i] + column);
      add_product(sums[i], query, state[i]);
    });
  }
  const Vec outs = lane_sums(sums);
  unroll<kQuarters>([&](int i) { out[i * apart] = outs[i]; });
}

// Steps the start in place through the first `count` tokens, in strips of neighbouring rows.
[[gnu::noinline, gnu::flatten]] inline void mamba2_strips(const ScanBlock& in, int count) {
  const ScanBlock block = in;
  const int strips = block.rows / kQuarters;
  for (int strip = 0; strip < strips; ++strip) {
    const Quarters rows(block.start, strip * kQuarters, 1);
    for (int t = 0; t < count; ++t) {
      prefetch_rows(in, t, strip, strips);
      mamba2_step(block.tokens[t], rows, rows, strip * kQuarters, 1, block.columns);
    }
  }
}

// Steps the whole state to the block's end, in the order that memory is fastest in. The processor
// is slow to find new streams, so the last few rows prefetch the starts of the next state's.
inline void mamba2_quarters(const ScanBlock& block, int token) {
  constexpr int kLastRows = 4;
  constexpr int kLinesPerRow = 4;
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  StateAhead ahead(block);
  prefetch_rows(block, token);
  for (std::ptrdiff_t row = 0; row < quarter; ++row) {
    for (int line = 0; row + kLastRows >= quarter && line < kLinesPerRow; ++line)
      ahead.step(kCacheLine);
    mamba2_step(block.tokens[token], {block.start, row, quarter}, {block.end, row, quarter}, row,
                quarter, block.columns);
  }
}

[[gnu::flatten]] inline void mamba2(const ScanBlock& in) {
  const ScanBlock block = in;
  for (int t = 0; t < block.count; ++t) {
    const ScanToken token = block.tokens[t];
    for (int i = 0; i < block.rows; i += kLanes)
      store(splat(token.rate) * load(token.value + i), token.out + i);
  }
  const int in_strips = tokens_in_strips(block);
  if (in_strips > 0) mamba2_strips(in, in_strips);
  if (in_strips < block.count) mamba2_quarters(block, in_strips);
  for (int t = 0; t < block.count; ++t) {
    const ScanToken token = block.tokens[t];
    for (int i = 0; i < block.rows; i += kLanes)
      store(fma(splat(block.skip), load(token.value + i), load(token.out + i)), token.out + i);
  }
}

}  // namespace octavo::cpu::OCTAVO_TARGET
