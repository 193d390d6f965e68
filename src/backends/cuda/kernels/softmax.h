// Turns a warp's scores into weights, one tile of keys after another.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cuda/kernels/item.h"
#include "backends/cuda/kernels/row_state.h"
#include "backends/cuda/kernels/scrub.h"

namespace octavo::cuda {

/// `Warp` says which rows and keys the warp's scores are. Lane r works out what the warp's row r
/// needs, and hands it to the threads that hold that row.
template <class Warp, HeadSize kHead>
class Softmax {
  using Scores = typename Warp::Scores;  // NOLINT(readability-redundant-typename)
  static constexpr int kKeys = Warp::kKeys;
  static constexpr int kRows = Scores::kOwnRows;

 public:
  using Keys = KeySet<kKeys>;

  OCTAVO_DEVICE Softmax(const AttendArguments& call, const CurrentItem& item)
      : call_(call), item_(item) {}

  /// Which of the task's rows the lane works for.
  OCTAVO_DEVICE static int lane_row_index() {
    return Warp::first_row() + (lane_index() % Warp::kRows);
  }

  /// The keys of a tile that the lane's row sees, given its reach.
  [[nodiscard]] OCTAVO_DEVICE Keys seen(KeyRange tile, KeyRange reach) const {
    const auto part_of = [&](int part) {
      return KeyRange{tile.begin + (part * Keys::kPartKeys),
                      tile.begin + ((part + 1) * Keys::kPartKeys)};
    };
    Keys keys;
    OCTAVO_UNROLL
    for (int part = 0; part < Keys::kParts; ++part)
      keys.parts[part] = mask_of(reach, part_of(part));
    if (item_.sequence.lengths.branches == 0) return keys;
    // The parts take turns in the first place. Unrolled, this long code would crowd its cache.
    OCTAVO_NO_UNROLL
    for (int part = 0; part < Keys::kParts; ++part) {
      const KeyMask own =
          keys.parts[0] & item_.visibility(call_.step).on_branch(lane_row().query, part_of(part));
      keys.parts[0] = keys.parts[Keys::kParts - 1];
      keys.parts[Keys::kParts - 1] = own;
    }
    return keys;
  }

  [[nodiscard]] OCTAVO_DEVICE Keys seen(KeyRange tile) const {
    return seen(tile, item_.reach(call_, lane_row_index()));
  }

  /// Afterwards, a logit is a score times the item's unit.
  OCTAVO_DEVICE void make_logits(Scores& scores, KeyRange tile) const {
    if (!item_.scales_first) return;
    const float scale = item_.scale;
    OCTAVO_UNROLL
    for (int row = 0; row < kRows; ++row)
      scores.each(row, [&](float& score, int) { score *= scale; });
    if constexpr (!kHead.latent()) {
      if (const auto& softcap = call_.step.spec.variant.softcap) {
        const float inverse = 1 / *softcap;
        OCTAVO_UNROLL
        for (int row = 0; row < kRows; ++row)
          scores.each(row, [&](float& score, int) { score = tanh_of(score * inverse) * *softcap; });
      }
      if (call_.alibi_slopes.rank != 0) add_alibi(scores, tile);
    }
  }

  OCTAVO_DEVICE static void mask(Scores& scores, const Keys& seen) {
    OCTAVO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Keys own;
      OCTAVO_UNROLL
      for (int part = 0; part < Keys::kParts; ++part)
        own.parts[part] = of_row(seen.parts[part], row) >> Scores::first_column();
      scores.each(row, [&](float& score, int column) {
        if (!own.has(Scores::column_step(column))) score = -INFINITY;
      });
    }
  }

  /// Turns logits into weights. The sums so far must then be multiplied by `rescale`. A row's four
  /// threads keep their own parts of its normalizer's sum until the segment ends.
  OCTAVO_DEVICE void weigh(Scores& scores, Normalizers<kRows>& normalizers,
                           float (&rescale)[kRows]) const {
    const float to_base_2 = item_.unit() * kLog2E;
    float tops[kRows];
    OCTAVO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      // Two chains, so that a warp has enough independent work.
      float top[2] = {normalizers.at[row].max, normalizers.at[row].max};
      scores.each(row, [&](float score, int i) { top[i % 2] = fmaxf(top[i % 2], score); });
      tops[row] = fmaxf(top[0], top[1]);
    }
    OCTAVO_UNROLL
    for (int lanes = 1; lanes <= 2; lanes *= 2) {
      OCTAVO_UNROLL
      for (float& top : tops) top = fmaxf(top, ptx::shuffle_xor(top, lanes));
    }
    OCTAVO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto [max, sum] = normalizers.at[row];
      const float top = tops[row];
      rescale[row] = ptx::exp2((max - top) * to_base_2);
      float total = sum * rescale[row];
      scores.each(
          row, [&](float& score, int) { total += score = ptx::exp2((score - top) * to_base_2); });
      normalizers.at[row] = {.max = top, .sum = total};
    }
  }

  /// Calls `body(row)` for those of the thread's rows that see a key whose value has been scrubbed.
  /// A barrier must stand between the scrub and this.
  template <class Body>
  OCTAVO_DEVICE void each_spoiled_row(const Keys& seen, const Body& body) const {
    const Keys scrubbed = Keys::of(item_.spoiled);
    const std::uint32_t rows = ptx::ballot(scrubbed.meets(seen)) >> Scores::first_row();
    OCTAVO_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if ((rows >> Scores::row_step(row) & 1) != 0) body(row);
    }
  }

 private:
  // Within 2e-7, in half the instructions of tanhf. Near 0, the exponential would
  // cancel, and the series takes over.
  OCTAVO_DEVICE static float tanh_of(float x) {
    const float square = x * x;
    const float series =
        fmaf(fmaf(fmaf(square, -17.0F / 315, 2.0F / 15), square, -1.0F / 3) * square, x, x);
    const float far = fmaf(-2, ptx::reciprocal(ptx::exp2(x * (2 * kLog2E)) + 1), 1);
    return square < 0.04F ? series : far;
  }

  [[nodiscard]] OCTAVO_DEVICE Row lane_row() const { return item_.row(call_, lane_row_index()); }

  // What the lane of one of the thread's own rows has worked out.
  template <class T>
  OCTAVO_DEVICE static T of_row(T value, int row) {
    return ptx::shuffle(value, Scores::first_row() + Scores::row_step(row));
  }

  OCTAVO_DEVICE void add_alibi(Scores& scores, KeyRange tile) const {
    const Shard& shard = call_.step.spec.shard;
    const Row own = lane_row();
    const int first_column = Scores::first_column();
    const float slope = -float_at(call_.alibi_slopes, own.head);
    const std::int32_t query = item_.sequence.lengths.context() + own.query;
    OCTAVO_UNROLL
    for (int first = 0; first < kKeys; first += kLanes) {
      const auto key = static_cast<std::int32_t>(shard.position(tile.begin + first + lane_index()));
      OCTAVO_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float row_slope = of_row(slope, row);
        const std::int32_t position = of_row(query, row);
        OCTAVO_UNROLL
        for (int column = 0; column < std::min(+kKeys, +kLanes) / 4; ++column) {
          const auto distance = static_cast<float>(
              position - ptx::shuffle(key, first_column + Scores::column_step(column)));
          float& score = scores(row, (first / 4) + column);
          score = fmaf(row_slope, fabsf(distance), score);
        }
      }
    }
  }

  const AttendArguments& call_;
  const CurrentItem& item_;
};

}  // namespace octavo::cuda
