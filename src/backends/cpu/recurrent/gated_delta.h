// The gated delta rule. Every loop here sums over the rows in the same order, so a token's bits do
// not depend on which of them computes it.
#pragma once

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

  Vec decay;
};

struct ChannelDecay {
  explicit ChannelDecay(const ScanToken& token) : decays(token.channel_decays) {}
  Vec operator[](std::ptrdiff_t row) const { return splat(decays[row]); }
  static const float* recall_key(const ScanToken& token) { return token.decayed_key; }

  const float* decays;
};

// `out = S^T key`.
inline void recall(const ScanBlock& block, const float* key, float* out) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t columns = block.columns;
  for (int column = 0; column < columns; column += kLanes) store(splat(0), out + column);
  for (std::ptrdiff_t row = 0; row < quarter; ++row) {
    const Quarters from(block.start, row, quarter);
    const Splats keys(key + row, quarter);
    for (std::ptrdiff_t column = 0; column < columns; column += kLanes) {
      Vec sum = load(out + column);
      unroll<kQuarters>([&](int i) { add_product(sum, keys[i], load(from[i] + column)); });
      store(sum, out + column);
    }
  }
}

// What a token adds along its key, given S^T k in its `out`.
inline Vec correction(const ScanToken& token, int column) {
  return splat(token.rate) *
         fma(splat(-token.decay), load(token.out + column), load(token.value + column));
}

// Steps a strip in place. The same sweep leaves S^T k for the next token. Its addresses need all of
// x86's registers, so it is not inlined.
template <class Decay>
[[gnu::noinline, gnu::flatten]] void step_strip(const ScanBlock& block, const ScanToken& token,
                                                const ScanToken& next, int column) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t stride = block.start.stride;
  const float* keys = token.key;
  const float* queries = token.query;
  const float* next_keys = Decay::recall_key(next);
  float* states = block.start.at + column;
  const Decay decays(token);
  Vec update[kStripVectors];
  Vec outs[kStripVectors] = {};
  Vec recalled[kStripVectors] = {};
  unroll<kStripVectors>([&](int j) { update[j] = correction(token, column + (j * kLanes)); });
  for (std::ptrdiff_t row = 0; row < quarter; ++row, states += stride) {
    unroll<kQuarters>([&](int i) {
      const Vec decay = decays[row + (i * quarter)];
      const Vec key = splat(keys[row + (i * quarter)]);
      const Vec query = splat(queries[row + (i * quarter)]);
      const Vec next_key = splat(next_keys[row + (i * quarter)]);
      unroll<kStripVectors>([&](int j) {
        float* const at = states + (i * quarter * stride) + (j * kLanes);
        Vec state = decay * load(at);
        add_product(state, key, update[j]);
        store(state, at);
        add_product(outs[j], query, state);
        add_product(recalled[j], next_key, state);
      });
    });
  }
  unroll<kStripVectors>([&](int j) {
    store(outs[j], token.out + column + (j * kLanes));
    store(recalled[j], next.out + column + (j * kLanes));
  });
}

// Steps the whole state to the block's end, in the order that memory is fastest in. Memory would
// idle meanwhile, so it prefetches what there is time for: half of each quarter of the next state.
template <class Decay>
void step_rows(const ScanBlock& block, const ScanToken& token) {
  const std::ptrdiff_t quarter = block.rows / kQuarters;
  const std::ptrdiff_t columns = block.columns;
  float* const updates = token.value;
  float* const out = token.out;
  const Decay decays(token);
  for (int column = 0; column < columns; column += kLanes) {
    store(correction(token, column), updates + column);
    store(splat(0), out + column);
  }
  std::uintptr_t ahead = block.ahead;
  const std::uintptr_t apart = quarter * columns * sizeof(float);
  for (std::ptrdiff_t row = 0; row < quarter; ++row) {
    const Quarters from(block.start, row, quarter);
    const Quarters to(block.end, row, quarter);
    const Splats keys(token.key + row, quarter);
    const Splats queries(token.query + row, quarter);
    Vec decay[kQuarters];
    unroll<kQuarters>([&](int i) { decay[i] = decays[row + (i * quarter)]; });
    for (std::ptrdiff_t column = 0; column < columns; column += kLanes) {
      const Vec update = load(updates + column);
      Vec sum = load(out + column);
      Vec state[kQuarters];
      unroll<kQuarters>([&](int i) { Prefetcher::prefetch(ahead + (i * apart)); });
      ahead += sizeof(Vec) / 2;
      unroll<kQuarters>([&](int i) { state[i] = decay[i] * load(from[i] + column); });
      unroll<kQuarters>([&](int i) {
        add_product(state[i], keys[i], update);
        store(state[i], to[i] + column);
        add_product(sum, queries[i], state[i]);
      });
      store(sum, out + column);
    }
  }
}

template <class Decay>
[[gnu::flatten]] void gated_delta(const ScanBlock& block) {
  const int last = block.count - 1;
  recall(block, Decay::recall_key(block.tokens[0]), block.tokens[0].out);
  for (int column = 0; column < block.columns; column += kStripColumns) {
    for (int t = 0; t < last; ++t) {
      step_strip<Decay>(block, block.tokens[t], block.tokens[t + 1], column);
    }
  }
  step_rows<Decay>(block, block.tokens[last]);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
