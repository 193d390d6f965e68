// The QK microkernel of a wide panel, where a vector holds one element of many rows. Queries are
// packed in the order of their use, as [chain][element][row]. The keys are floats or pairs.
#pragma once

#include "backends/cpu/kernels/lanes.h"
#include "backends/cpu/kernels/score_order.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// Deals a row's `count` elements out to kCount chains, two rounds at a time. Of those, a chain has
/// two elements that lie kApart. The elements that are left over are dealt out one by one.
template <int kCount, int kApart>
struct Chains {
  static constexpr int kSize = kCount;
  static constexpr int kTurn = kApart;

  static int in_twos(int count) { return count & -(2 * kSize); }
  static int longest(int count) { return (count + kSize - 1) / kSize; }
  static int first_element(int chain) { return chain + (chain & -kTurn); }

  /// Where an element is packed.
  static unsigned place(int count, unsigned element) {
    const unsigned leftover = in_twos(count);
    if (element >= leftover) return (element % kSize * longest(count)) + (element / kSize);
    const unsigned chain = (element % (2 * kSize) / (2 * kTurn) * kTurn) + (element % kTurn);
    return (chain * longest(count)) + (element / (2 * kSize) * 2) + (element / kTurn % 2);
  }
};

template <class Key>
using AttentionChains = Chains<kScoreChains, kScoreTurn<Key>>;
/// For sums that are exact, and for the indexer, which has no narrow panels to agree with.
using OneChain = Chains<1, 1>;

template <class T, class Order>
[[gnu::flatten]] void pack_wide(const Rows& in, int width, float* packed) {
  const Rows queries = in;
  const int count = elements_in<T>(queries);
  for (int row = 0; row < width; row += kLanes) {
    for (int first = 0; first < count; first += kLanes) {
      Vec block[kLanes];
      load_column<T, kLanes>(queries, row, first, block);
      transpose(block);
      unroll<kLanes>([&](int i) {
        if (first + i < count)
          store(block[i], packed + (Order::place(count, first + i) * width) + row);
      });
    }
  }
}

// Each sum is one key by a vector of rows: 3 vectors by 4 keys, with 3 queries and a broadcast key,
// are all of 16 registers. A single vector needs 8 keys to cover the FMA's latency. Integers
// need one more register for their products.
template <class T, class Order, int kVectors>
[[gnu::flatten]] void score_wide(const float* packed, const Rows& keys, float scale, float* scores,
                                 Prefetcher& prefetcher) {
  constexpr int kKeys = kRegisters == 32 || kVectors == 1 ? 8
                        : kIsInteger<T> && kVectors == 3  ? 3
                                                          : 4;
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kSums = kKeys * kVectors;
  constexpr int kCount = Order::kSize;
  const int count = elements_in<T>(keys);
  const int in_twos = Order::in_twos(count);
  Prefetcher ahead = prefetcher;
  for (int first = 0; first < keys.count; first += kKeys, scores += kKeys * kWidth) {
    const T* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<T>(keys, first + j); });
    Vec chains[kCount][kSums];
#pragma GCC unroll 1
    for (int chain = 0; chain < kCount; ++chain) {
      const float* queries = packed + (chain * Order::longest(count) * kWidth);
      Vec sums[kSums];
      const auto add = [&](std::ptrdiff_t element,
                           bool starts = false) __attribute__((always_inline)) {
        Vec query[kVectors];
        unroll<kVectors>([&](int v) { query[v] = load(queries + (v * kLanes)); });
        queries += kWidth;
        unroll<kKeys>([&](int j) {
          const Vec k = splat(__builtin_bit_cast(float, key[j][element]));
          unroll<kVectors>([&](int v) {
            Vec& sum = sums[(j * kVectors) + v];
            starts ? void(sum = query[v] * k) : add_products<T>(sum, query[v], k);
          });
        });
      };
      const auto add_twos = [&](std::ptrdiff_t element, int twos) __attribute__((always_inline)) {
        // The driver counts a float for each channel.
        constexpr int kBytes = 2 * kKeys * kChannelsIn<T> * sizeof(float);
        constexpr Loop kLoop = kCount == 1 ? Loop::kRagged : Loop::kRolled;
        paced<kBytes, kLoop>(twos, ahead, [&](std::ptrdiff_t /*two*/) {
          add(element);
          add(element + Order::kTurn);
          element += 2 * kCount;
        });
      };
      const std::ptrdiff_t start = Order::first_element(chain);
      // Chains gain from starting with a product, but with 24 sums that makes GCC spill.
      constexpr bool kStartsAtZero = kCount == 1 || kRegisters == 32;
      if (kStartsAtZero || in_twos == 0) {
        unroll<kSums>([&](int i) { sums[i] = splat(0); });
        if constexpr (kStartsAtZero) add_twos(start, in_twos / (2 * kCount));
      } else {
        add(start, /*starts=*/true);
        add(start + Order::kTurn);
        add_twos(start + (2 * kCount), (in_twos / (2 * kCount)) - 1);
      }
      for (std::ptrdiff_t element = in_twos + chain; element < count; element += kCount)
        add(element);
      unroll<kSums>([&](int i) { chains[chain][i] = sums[i]; });
    }
    unroll<kSums>([&](int i) {
      Vec tree[2 * kCount];
      unroll<kCount>([&](int chain) { tree[chain] = chains[chain][i]; });
      unroll<kCount - 1>(
          [&](int node) { tree[kCount + node] = tree[2 * node] + tree[(2 * node) + 1]; });
      store(as_floats<T>(tree[(2 * kCount) - 2]) * splat(scale), scores + (i * kLanes));
    });
  }
  prefetcher = ahead;
}

template <class T, class Order>
void score_wide(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                Prefetcher& ahead) {
  with_constant<kWidePanelVectors>((rows + kLanes - 1) / kLanes, [&](auto vectors) {
    score_wide<T, Order, decltype(vectors)::value>(packed, keys, scale, scores, ahead);
  });
}

}  // namespace octavo::cpu::OCTAVO_TARGET
