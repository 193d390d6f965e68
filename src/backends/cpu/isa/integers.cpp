// QK and PV over integer codes. It is compiled once for each instruction set, as kernel_set.cpp is.
//
// A query is rounded to 16-bit integers, and so is each row's tile of weights, once the values'
// scales are multiplied in. The largest of each becomes 32767. Sums of their products with codes
// are exact in 32 bits, so they have no order, and narrow and wide panels agree by themselves.

#include "backends/cpu/formats/integer.h"
#include "backends/cpu/kernels/scores_wide.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/values.h"

#ifdef OCTAVO_INTEGER_DOT
namespace octavo::cpu::OCTAVO_TARGET {
namespace {

constexpr float kLargestInteger = 32767;

// A smaller row is rounded as if this were its largest magnitude, so that its factor is finite.
constexpr float kLeastMagnitude = 0x1p-110F;

// Floats near this one are 1 apart, so adding it rounds, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

Integers integers(Vec v) { return reinterpret_cast<Integers>(v); }

// Of magnitudes. As integers, NaN's bits are the largest.
Vec larger(Vec a, Vec b) {
  const Integers x = integers(a);
  const Integers y = integers(b);
  return reinterpret_cast<Vec>(x < y ? y : x);
}

// A panel's scores and weights lie key by key. Calls `body(i)` for each vector of them that starts
// with the rows from `lane` on, and lies below `count`.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int lane, int width, int count,
                                                   const Body& body) {
  const int step = width > kLanes ? width : kLanes;
  for (std::ptrdiff_t i = lane; i < count; i += step) body(i);
}

// A number for each key and row of a panel, and room for a vector more.
struct alignas(kCacheLine) PanelFloats {
  float at[((kTileKeys + 1) * kMaxPanelRows) + kLanes];
};

// Gives every row of a panel each key's scale.
template <class Code>
[[gnu::always_inline]] inline void spread_scales(const Rows rows, int width, float* to) {
  for (int lane = 0; lane < width; lane += kLanes) {
#pragma GCC unroll 4
    for (int key = 0; key < rows.count; ++key)
      store(splat(ScaledRows<Code>::scale_of(rows, key)), to + (key * width) + lane);
  }
}

// Packed queries end with each row's unit, repeated to fill a vector.
int units_offset(int channels, int width) {
  return ((channels / 2) + kLanes - 1) / kLanes * kLanes * width;
}

void pack_units(const Rows& queries, int width, float* packed) {
  float* const units = packed + units_offset(queries.channels, width);
  for (int lane = 0; lane < width || lane < kLanes; ++lane) {
    const int row = lane % width;
    units[lane] = row < queries.count ? ScaledRows<Int16Pair>::scale_of(queries, row) : 0;
  }
}

template <class Code>
void scale_scores(const float* packed, int width, const Rows& keys, float* scores) {
  PanelFloats scales;
  spread_scales<Code>(keys, width, scales.at);
  const float* const units = packed + units_offset(keys.channels, width);
  for (int lane = 0; lane < width; lane += kLanes) {
    const Vec unit = load(units + lane);
    for_each_vector(lane, width, keys.count * width, [&](std::ptrdiff_t i) {
      store(load(scores + i) * unit * load(scales.at + i), scores + i);
    });
  }
}

// Adds neighbours among kCount sums, and among their lanes that lie kBit apart. After all bits,
// lane i of the one vector left is the total of sum i. Sums that are askew need no picks.
template <int kCount, int kBit, bool kAskew>
[[gnu::always_inline]] inline void add_neighbours(const Vec* sums, Vec* to) {
  unroll<kCount / 2>([&](int i) {
    const Vec a = sums[2 * i];
    const Vec b = sums[(2 * i) + 1];
    const Vec traded = swap_lanes<kBit>(kAskew ? b : pick<kBit>(b, a));
    to[i] = reinterpret_cast<Vec>(integers(kAskew ? a : pick<kBit>(a, b)) + integers(traded));
  });
}

template <int kRows, int kBit>
[[gnu::always_inline]] inline Vec totals(const Vec* sums) {
  Vec fewer[kLanes / (2 * kBit)];
  add_neighbours<kLanes / kBit, kBit, (kBit < kRows)>(sums, fewer);
  if constexpr (2 * kBit < kLanes) return totals<kRows, 2 * kBit>(fewer);
  return fewer[0];
}

// What the prefetcher counts for a vector of each key of a block.
template <int kRows>
constexpr int kBytesPerVector = kLanes / kRows * 2 * kLanes * kSteppingBytes<Pair<Int8>>;

// A vector holds channels of one key. Queries are packed askew, as in scores_narrow.h.
template <int kRows, Loop kLoop = Loop::kRagged>
[[gnu::flatten, gnu::noinline]] void score_codes(const float* packed, const Rows& in, float scale,
                                                 float* scores, Prefetcher& prefetcher) {
  using Codes = Pair<Int8>;
  constexpr int kKeys = kLanes / kRows;
  const Rows keys = in;
  const int count = elements_in<Codes>(keys);
  Prefetcher ahead = prefetcher;
  // Summing lanes is a long chain of latencies, so all but its first link wait until all blocks can
  // do it side by side.
  Vec unsummed[kTileKeys * kRows / 2];
  Vec* end = unsummed;
  for (int first = 0; first < keys.count; first += kKeys, end += kLanes / 2) {
    const Codes* key[kKeys];
    unroll<kKeys>([&](int j) { key[j] = row_of<Codes>(keys, first + j); });
    Vec sums[kLanes];
    unroll<kLanes>([&](int i) { sums[i] = splat(0); });
    const auto add = [&](std::ptrdiff_t element, int left) __attribute__((always_inline)) {
      Vec query[kRows];
      unroll<kRows>([&](int r) { query[r] = load(packed + (element * kRows) + (r * kLanes)); });
      unroll<kKeys>([&](int j) {
        const Vec codes = load_up_to(key[j] + element, left);
        unroll<kRows>([&](int r) { add_products<Codes>(sums[(j * kRows) + r], query[r], codes); });
      });
    };
    paced<kBytesPerVector<kRows>, kLoop>(
        count / kLanes, ahead, [&](std::ptrdiff_t vector) { add(vector * kLanes, kLanes); });
    // A head is a multiple of 16 channels, which are half a vector of 16 lanes.
    if (kLanes == 16 && kLoop != Loop::kWhole && count % kLanes != 0)
      add(count - (kLanes / 2), kLanes / 2);
    add_neighbours<kLanes, 1, (kRows > 1)>(sums, end);
  }
  for (const Vec* at = unsummed; at < end; at += kLanes / 2, scores += kLanes)
    store(as_floats<Codes>(totals<kRows, 2>(at)) * splat(scale), scores);
  prefetcher = ahead;
}

}  // namespace

// Staged queries and keys are rows of Int16Pair, each with its scale after it.

template <class T>
void IntegerScores::stage_queries(const Rows& queries, float* staged, int stride) {
  const int count = queries.channels;
  // Past 512 channels, a score could overflow.
  const float limit = count <= 512 ? kLargestInteger : (kLargestInteger - 1) / 2;
  static_assert(kLargestInteger * 128 * 512 < 0x1p31F && kMaxHeadDim <= 2 * 512);
  for (int row = 0; row < queries.count; ++row, staged += stride) {
    float rotated[kMaxHeadDim];
    rotate<T>(row_of<std::byte>(queries, row), 1, rotated, count);
    const float largest = largest_magnitude(rotated, count);
    const float top = largest < kLeastMagnitude ? kLeastMagnitude : largest;
    const float factor = limit / top;
    std::int16_t rounded[kMaxHeadDim];
    for (int i = 0; i < count; ++i) {
      const float sum = (rotated[i] * factor) + kRounder;
      rounded[i] = static_cast<std::int16_t>(__builtin_bit_cast(std::int32_t, sum));
    }
    std::memcpy(staged, rounded, bytes_of_row<Int16Pair>(count));
    // An infinite query has no integers, and so gets NaN.
    staged[count / 2] = (top / limit) + (top * 0);
  }
}

template void IntegerScores::stage_queries<float>(const Rows&, float*, int);
template void IntegerScores::stage_queries<BFloat16>(const Rows&, float*, int);
template void IntegerScores::stage_queries<Float16>(const Rows&, float*, int);

void IntegerScores::pack_narrow(const Rows& queries, int width, float* packed) {
  for (int i = 0; i < elements_in<Int16Pair>(queries); i += kLanes) {
    Vec rows[kNarrowPanelRows];
    load_column<Int16Pair, kNarrowPanelRows>(queries, 0, i, rows);
    if (width == 2) skew<2>(rows);
    if (width == 4) skew<4>(rows);
    for (int row = 0; row < width; ++row) store(rows[row], packed + (i * width) + (row * kLanes));
  }
  pack_units(queries, width, packed);
}

void IntegerScores::score_narrow(const float* packed, int rows, const Rows& keys, float scale,
                                 float* scores, Prefetcher& ahead) {
  const int width = rows > 2 ? kNarrowPanelRows : rows;
  // A block is so short that even passing by the loops for its last channels would show.
  const bool whole = keys.channels % (calls_per_step(kBytesPerVector<4>) * 2 * kLanes) == 0;
  const auto score = width == 1   ? score_codes<1>
                     : width == 2 ? score_codes<2>
                     : whole      ? score_codes<4, Loop::kWhole>
                                  : score_codes<4>;
  score(packed, keys, scale, scores, ahead);
  scale_scores<Int8>(packed, width, keys, scores);
}

void IntegerScores::stage_keys(const Rows& keys, float* staged, int stride) {
  const int count = elements_in<Pair<Int8>>(keys);
  for (int key = 0; key < keys.count; ++key, staged += stride) {
    convert(row_of<Pair<Int8>>(keys, key), staged, count);
    staged[count] = ScaledRows<Int8>::scale_of(keys, key);
  }
}

void IntegerScores::pack_wide(const Rows& queries, int width, float* packed) {
  OCTAVO_TARGET::pack_wide<Int16Pair, OneChain>(queries, width, packed);
  pack_units(queries, width, packed);
}

void IntegerScores::score_wide(const float* packed, int rows, const Rows& keys, float scale,
                               float* scores, Prefetcher& ahead) {
  OCTAVO_TARGET::score_wide<Int16Pair, OneChain>(packed, rows, keys, scale, scores, ahead);
  scale_scores<Int16Pair>(packed, (rows + kLanes - 1) / kLanes * kLanes, keys, scores);
}

// Any two keys may be a pair. Those that lie half a tile apart need no moves across lanes.
template <class Code>
void IntegerValues<Code>::accumulate(const Weights& weights, const Rows& values,
                                     const float* rescale, float* sums, int stride,
                                     Prefetcher& ahead) {
  const int width = weights.width;
  const int count = values.count * width;
  const int pairs = (values.count + 1) / 2;
  PanelFloats numbers;
  PanelFloats paired;
  float* const at = numbers.at;
  float units[kMaxPanelRows];
  spread_scales<Code>(values, width, at);
  for (int i = 0; i < width; i += kLanes) store(splat(0), at + count + i);
  for (int lane = 0; lane < weights.rows; lane += kLanes) {
    Vec top = splat(kLeastMagnitude);
    for_each_vector(lane, width, count, [&, from = weights.at](std::ptrdiff_t i) {
      const Vec scaled = load_up_to(from + i, count - static_cast<int>(i)) * load(at + i);
      top = larger(top, reinterpret_cast<Vec>(integers(scaled) & 0x7fffffff));
      store(scaled, at + i);
    });
    top = across_keys(top, width, larger);
    store(top / splat(kLargestInteger), units + lane);
    const Vec factor = splat(kLargestInteger) / top;
    for_each_vector(lane, width, pairs * width, [&](std::ptrdiff_t i) {
      const auto rounded = [&](std::ptrdiff_t place) {
        return integers(fma(load(at + place), factor, splat(kRounder)));
      };
      const Integers both = (rounded(i) & 0xffff) | (rounded(i + (pairs * width)) << 16);
      store(reinterpret_cast<Vec>(both), paired.at + i);
    });
  }

  const std::byte* rows[kTileKeys];
  for (int i = 0; i < pairs; ++i) {
    rows[2 * i] = values.at[i];
    rows[(2 * i) + 1] = values.at[i + pairs < values.count ? i + pairs : i];
  }
  const auto kernel =
      width > kNarrowPanelRows ? accumulate_wide<Pair<Code>> : accumulate_narrow<Pair<Code>>;
  kernel({.at = paired.at, .width = width, .rows = weights.rows, .units = units},
         {.at = rows, .offset = values.offset, .count = 2 * pairs, .channels = values.channels},
         rescale, sums, stride, ahead);
}

template <class Code>
bool IntegerValues<Code>::are_finite(const Rows& values) {
  float zero = 0;  // Or NaN.
  for (int key = 0; key < values.count; ++key) zero += ScaledRows<Code>::scale_of(values, key) * 0;
  return zero == 0;
}

template struct IntegerValues<Int8>;
template struct IntegerValues<Nibbles>;

}  // namespace octavo::cpu::OCTAVO_TARGET
#endif
