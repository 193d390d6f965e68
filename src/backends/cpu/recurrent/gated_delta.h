// The gated delta rule. Every loop here sums over the rows in the same order, so a token's bits do
// not depend on which of them computes it.
#pragma once

#include "backends/cpu/recurrent/ahead.h"
#include "backends/cpu/recurrent/quarters.h"

namespace octavo::cpu::OCTAVO_TARGET {

// A state's columns evolve apart, so a strip of them stays in L1 through a block of tokens. It is
// at least a line wide, and has the 4 sums that keep two FMA ports busy beside the updates.
inline constexpr int kStripVectors = kLanes < 8 ? 4 : 2;
inline constexpr int kStripColumns = kStripVectors * kLanes;

// A token's decay for each row of the state. A token recalls from the state before it decays: one
// decay for the head is applied to the sum afterwards, and those of the channels to the key first.
struct HeadDecay {
  explicit HeadDecay(const ScanToken& token) : decay(splat(token.decay)) {}
  Vec operator[](std::ptrdiff_t /*row*/) const { return decay; }
  static const float* recall_key(const ScanToken& token) { return token.key; }
  void advance() {}

  Vec decay;
};

struct ChannelDecay {
  explicit ChannelDecay(const ScanToken& token) : decays(token.channel_decays) {}
  Vec operator[](std::ptrdiff_t row) const { return splat(decays[row]); }
  static const float* recall_key(const ScanToken& token) { return token.decayed_key; }
  void advance() { decays = opaque(decays + 1); }

  const float* decays;
};

// A lone token passes over the state twice, and the second pass reads nothing from memory. So that
// memory never idles, each pass prefetches half as many bytes of the next state as it reads.
inline constexpr int kHalfStripBytes = kStripColumns * sizeof(float) / 2;

// `out = S^T key`. It returns `ahead` as far as it got.
template <bool kPrefetches>
[[gnu::noinline, gnu::flatten]] StateAhead recall(const ScanBlock& block, const float* key,
                                                  float* out, StateAhead ahead) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t columns = block.columns;
  for (int column = 0; column < columns; column += kLanes) store(splat(0), out + column);
  for (std::ptrdiff_t row = 0; row < quarter; ++row) {
    const Quarters from(block.start, row, quarter);
    const Splats keys(key + row, quarter);
    for (std::ptrdiff_t first = 0; first < columns; first = opaque(first + kStripColumns)) {
      if constexpr (kPrefetches) ahead.step(kHalfStripBytes);
      unroll<kStripVectors>([&](int j) {
        Vec sum = load(out + first + (j * kLanes));
        unroll<kQuarters>(
            [&](int i) { add_product(sum, keys[i], load(from[i] + first + (j * kLanes))); });
        store(sum, out + first + (j * kLanes));
      });
    }
  }
  return ahead;
}

// What a token adds along its key, given S^T k.
inline Vec correction(const ScanToken& token, std::ptrdiff_t column, Vec recalled) {
  return splat(token.rate) * fma(splat(-token.decay), recalled, load(token.value + column));
}

// Steps a strip in place through `count` tokens. Each sweep also sums S^T k for the next token; the
// first token's comes in its `out`, and that of a token past `count` is left in its own.
template <class Decay>
[[gnu::noinline, gnu::flatten]] void step_strip(const ScanBlock& block, int strip, int count) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t offsets[] = {0, opaque(quarter), opaque(2 * quarter), opaque(3 * quarter)};
  const std::ptrdiff_t column = strip * kStripColumns;
  const Matrix strip_start{.at = block.start.at + column, .stride = block.start.stride};
  const int last = block.count - 1;
  const int strips = block.columns / kStripColumns;
  Vec recalled[kStripVectors];
  unroll<kStripVectors>(
      [&](int j) { recalled[j] = load(block.tokens[0].out + column + (j * kLanes)); });
  for (int t = 0; t < count; ++t) {
    prefetch_rows(block, t, strip, strips);
    const ScanToken& token = block.tokens[t];
    const float* keys = token.key;
    const float* queries = token.query;
    const float* next_keys = Decay::recall_key(block.tokens[t < last ? t + 1 : t]);
    Decay decays(token);
    Vec update[kStripVectors];
    Vec outs[kStripVectors] = {};
    unroll<kStripVectors>([&](int j) {
      update[j] = correction(token, column + (j * kLanes), recalled[j]);
      recalled[j] = splat(0);
    });
    Quarters states(strip_start, 0, quarter);
    for (const float* const end = keys + quarter; keys != end;) {
      unroll<kQuarters>([&](int i) {
        const Vec decay = decays[offsets[i]];
        const Vec key = splat(keys[offsets[i]]);
        const Vec query = splat(queries[offsets[i]]);
        const Vec next_key = splat(next_keys[offsets[i]]);
        unroll<kStripVectors>([&](int j) {
          Vec state = decay * load(states[i] + (j * kLanes));
          add_product(state, key, update[j]);
          store(state, states[i] + (j * kLanes));
          add_product(outs[j], query, state);
          add_product(recalled[j], next_key, state);
        });
        states.at[i] = opaque(states[i] + strip_start.stride);
      });
      keys = opaque(keys + 1);
      queries = opaque(queries + 1);
      next_keys = opaque(next_keys + 1);
      decays.advance();
    }
    unroll<kStripVectors>([&](int j) { store(outs[j], token.out + column + (j * kLanes)); });
  }
  if (count == block.count) return;
  unroll<kStripVectors>(
      [&](int j) { store(recalled[j], block.tokens[last].out + column + (j * kLanes)); });
}

// Steps the whole state to the block's end, in the order that memory is fastest in.
template <class Decay>
[[gnu::noinline, gnu::flatten]] void step_rows(const ScanBlock& block, const ScanToken& token,
                                               StateAhead ahead) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t columns = block.columns;
  float* const updates = token.value;
  float* const out = token.out;
  const Decay decays(token);
  for (int column = 0; column < columns; column += kLanes) {
    store(correction(token, column, load(out + column)), updates + column);
    store(splat(0), out + column);
  }
  for (std::ptrdiff_t row = 0; row < quarter; ++row) {
    const Quarters from(block.start, row, quarter);
    const Quarters to(block.end, row, quarter);
    const Splats keys(token.key + row, quarter);
    const Splats queries(token.query + row, quarter);
    Vec decay[kQuarters];
    unroll<kQuarters>([&](int i) { decay[i] = decays[row + (i * quarter)]; });
    for (std::ptrdiff_t first = 0; first < columns; first = opaque(first + kStripColumns)) {
      ahead.step(kHalfStripBytes);
      unroll<kStripVectors>([&](int j) {
        const Vec update = load(updates + first + (j * kLanes));
        Vec sum = load(out + first + (j * kLanes));
        Vec state[kQuarters];
        unroll<kQuarters>(
            [&](int i) { state[i] = decay[i] * load(from[i] + first + (j * kLanes)); });
        unroll<kQuarters>([&](int i) {
          add_product(state[i], keys[i], update);
          store(state[i], to[i] + first + (j * kLanes));
          add_product(sum, queries[i], state[i]);
        });
        store(sum, out + first + (j * kLanes));
      });
    }
  }
}

template <class Decay>
void gated_delta(const ScanBlock& block) {
  const int in_strips = tokens_in_strips(block);
  const ScanToken& first = block.tokens[0];
  StateAhead ahead(block);
  if (in_strips < block.count) prefetch_rows(block, in_strips);
  if (in_strips == 0) {
    ahead = recall<true>(block, Decay::recall_key(first), first.out, ahead);
  } else {
    recall<false>(block, Decay::recall_key(first), first.out, ahead);
    for (int strip = 0; strip < block.columns / kStripColumns; ++strip)
      step_strip<Decay>(block, strip, in_strips);
  }
  if (in_strips < block.count) step_rows<Decay>(block, block.tokens[in_strips], ahead);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
