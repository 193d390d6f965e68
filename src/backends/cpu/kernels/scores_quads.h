// The QK microkernel of a narrow panel, where each quad of a vector holds elements of another key.
// A quad is four lanes.
#pragma once

#include "backends/cpu/kernels/score_order.h"

namespace octavo::cpu::OCTAVO_TARGET {

static_assert(kScoreChains == 4 && kRegisters == 32);

template <class Unit>
using Units [[gnu::vector_size(sizeof(Vec))]] = Unit;

template <class Unit>
inline constexpr int kUnitsIn = sizeof(Vec) / sizeof(Unit);

/// Unit i of the result is unit `Source::of(i)` of `a` and `b`, laid end to end.
template <class Unit, class Source, int... kIndex>
[[gnu::always_inline]] inline Vec shuffle(Vec a, Vec b,
                                          std::integer_sequence<int, kIndex...> /*units*/) {
  const auto x = reinterpret_cast<Units<Unit>>(a);
  const auto y = reinterpret_cast<Units<Unit>>(b);
#ifdef __clang__
  return reinterpret_cast<Vec>(__builtin_shufflevector(x, y, Source::of(kIndex)...));
#else
  return reinterpret_cast<Vec>(
      __builtin_shuffle(x, y, decltype(x < y){Constant<Source::of(kIndex)>::value...}));
#endif
}

template <class Unit, class Source>
[[gnu::always_inline]] inline Vec shuffle(Vec a, Vec b) {
  return shuffle<Unit, Source>(a, b, std::make_integer_sequence<int, kUnitsIn<Unit>>{});
}

inline constexpr int kQuadBytes = 16;
inline constexpr int kQuads = kLanes / 4;

/// The even or the odd ones among groups of kSize lanes: of all lanes, or within each quad.
template <int kParity, int kSize>
struct Alternate {
  static constexpr int of(int lane) {
    if (kSize == 4) return (lane / 4 * 8) + (4 * kParity) + (lane % 4);
    return (lane % 4 / 2 * kLanes) + (lane / 4 * 4) + (lane % 2 * 2) + kParity;
  }
};

/// Loads a vector of each of four rows: `to[q]` has the q-th quad of each.
[[gnu::always_inline]] inline void load_transposed(const std::byte* const* rows,
                                                   std::ptrdiff_t offset, Vec* to) {
  const auto row = [&](int i) { return load(reinterpret_cast<const float*>(rows[i] + offset)); };
  const auto even = [](Vec a, Vec b) { return shuffle<float, Alternate<0, 4>>(a, b); };
  const auto odd = [](Vec a, Vec b) { return shuffle<float, Alternate<1, 4>>(a, b); };
  const Vec a = row(0), b = row(1), c = row(2), d = row(3);
  to[0] = even(even(a, b), even(c, d));
  to[1] = even(odd(a, b), odd(c, d));
  to[2] = odd(even(a, b), even(c, d));
  to[3] = odd(odd(a, b), odd(c, d));
}

/// Of four vectors: lane j of each quad is `(a + b) + (c + d)` of that quad of `v[j]`.
[[gnu::always_inline]] inline Vec quad_sums(const Vec* v) {
  const auto neighbours = [](Vec a, Vec b) __attribute__((always_inline)) {
    return shuffle<float, Alternate<0, 1>>(a, b) + shuffle<float, Alternate<1, 1>>(a, b);
  };
  return neighbours(neighbours(v[0], v[1]), neighbours(v[2], v[3]));
}

/// Within each quad, one half of the 16-bit units of two vectors, in turn.
template <int kHalf>
struct Interleave {
  static constexpr int of(int i) {
    return (i % 2 * 2 * kLanes) + (i / 8 * 8) + (4 * kHalf) + (i % 8 / 2);
  }
};

/// The first units of all quads, then their second units, and so on.
template <class Unit>
struct AcrossQuads {
  static constexpr int of(int i) { return (i % kQuads * (kUnitsIn<Unit> / kQuads)) + (i / kQuads); }
};

/// Widens quads of T: `to[i]` has the elements from `4 * i` on of each quad.
template <class T>
[[gnu::always_inline]] inline void widen_quads(Vec quads, Vec* to) {
  if constexpr (sizeof(T) == sizeof(float)) {
    to[0] = quads;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    to[0] = shuffle<std::uint16_t, Interleave<0>>(splat(0), quads);
    to[1] = shuffle<std::uint16_t, Interleave<1>>(splat(0), quads);
#ifdef OCTAVO_PAIRED_KEYS
  } else if constexpr (std::is_same_v<T, Pair<Float8>>) {
    to_bfloat16(quads, to);
#endif
  } else {
    using Four = std::conditional_t<sizeof(T) == 2, std::uint64_t, std::uint32_t>;
    const Vec sorted = shuffle<Four, AcrossQuads<Four>>(quads, quads);
    T elements[kUnitsIn<T>];
    std::memcpy(elements, &sorted, sizeof sorted);
    unroll<2 / sizeof(T)>([&](int i) { load_two(elements + (2 * i * kLanes), to + (2 * i)); });
  }
}

// Keys are widened 16 bytes at a time, and queries are packed to match, as [quad][row][element].

template <class T>
inline constexpr int kInQuad = kQuadBytes / sizeof(T);

template <class T, class Key>
[[gnu::flatten]] void pack_narrow(const Rows& queries, int width, float* packed) {
  constexpr int kEach = kInQuad<Key>;
  constexpr int kStep = kEach > kLanes ? kEach : kLanes;
  const int count = elements_in<T>(queries);
  for (int row = 0; row < width; ++row) {
    for (int first = 0; first < count; first += kStep) {
      float elements[kStep] = {};
      for (int i = 0; row < queries.count && i < kStep && first + i < count; i += kLanes)
        store(load_up_to(row_of<T>(queries, row) + first + i, count - first - i), elements + i);
      unroll<kStep / kEach>([&](int quad) {
        std::memcpy(packed + ((first + (quad * kEach)) * width) + (row * kEach),
                    elements + (quad * kEach), kEach * sizeof(float));
      });
    }
  }
}

template <class T, int kRows>
[[gnu::flatten, gnu::noinline]] void score_narrow(const float* packed, const Rows& keys,
                                                  float scale, float* scores,
                                                  Prefetcher& prefetcher) {
  // Each sum is one vector of keys by one row. Eight keep two FMA ports of latency 4 busy.
  constexpr int kVectors = kRows < kNarrowPanelRows ? 4 : 2;
  constexpr int kKeys = kVectors * kQuads;
  // Four sums end as one vector of scores, so this many vectors have neighbouring keys in a quad.
  constexpr int kNeighbours = 4 / kRows;
  constexpr int kEach = kInQuad<T>;
  const int count = elements_in<T>(keys);
  const std::ptrdiff_t offset = keys.offset;
  const int whole = count / (kQuads * kEach);
  LocalAhead<Prefetcher, T, kRows> ahead{prefetcher};
  for (int first = 0; first < keys.count; first += kKeys, scores += kKeys * kRows) {
    const std::byte* key[kVectors][kQuads];
    unroll<kKeys>([&](int j) {
      const int vector = (j / (kNeighbours * kQuads) * kNeighbours) + (j % kNeighbours);
      key[vector][j / kNeighbours % kQuads] = keys.at[first + j] + offset;
    });
    Vec sums[kVectors * kRows];
    unroll<kVectors * kRows>([&](int i) { sums[i] = splat(0); });

    const auto add = [&](std::ptrdiff_t quad, const auto& quads_of) __attribute__((always_inline)) {
      Vec k[kVectors][kEach / 4];
      unroll<kVectors>([&](int v) { widen_quads<T>(quads_of(v), k[v]); });
      unroll<kEach / 4>([&](int step) {
        unroll<kRows>([&](int row) {
          const Vec query = splat_quad(packed + (((quad * kRows) + row) * kEach) + (4 * step));
          unroll<kVectors>(
              [&](int v) { add_products<T>(sums[(v * kRows) + row], query, k[v][step]); });
        });
      });
    };
    paced<kKeys * kQuads * kQuadBytes>(whole, ahead, [&](std::ptrdiff_t at) {
      Vec quads[kVectors][kQuads];
      unroll<kVectors>(
          [&](int v) { load_transposed(key[v], at * std::ptrdiff_t{sizeof(Vec)}, quads[v]); });
      unroll<kQuads>([&](int q) { add((at * kQuads) + q, [&](int v) { return quads[v][q]; }); });
    });
    std::ptrdiff_t quad = whole * kQuads;
    for (; quad < count / kEach; ++quad) {
      add(quad, [&](int v) {
        const std::byte* from[kQuads];
        unroll<kQuads>([&](int q) { from[q] = key[v][q] + (quad * kQuadBytes); });
        return load_quads(from);
      });
    }
    if (const int rest = count % kEach; rest != 0) {
      add(quad, [&](int v) {
        Vec ends = splat(0);
        unroll<kQuads>([&](int q) {
          std::memcpy(reinterpret_cast<std::byte*>(&ends) + (q * kQuadBytes),
                      key[v][q] + (quad * kQuadBytes), rest * sizeof(T));
        });
        return ends;
      });
    }
    unroll<kVectors * kRows / 4>(
        [&](int i) { store(quad_sums(sums + (4 * i)) * splat(scale), scores + (i * kLanes)); });
  }
  prefetcher = ahead;
}

template <class T>
void score_narrow(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                  Prefetcher& ahead) {
  if (rows == 1) return score_narrow<T, 1>(packed, keys, scale, scores, ahead);
  if (rows == 2) return score_narrow<T, 2>(packed, keys, scale, scores, ahead);
  score_narrow<T, kNarrowPanelRows>(packed, keys, scale, scores, ahead);
}

}  // namespace octavo::cpu::OCTAVO_TARGET
