// The three steps in which a panel attends to a tile: QK, the softmax and PV.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>

#include "backends/cpu/attention/results.h"

namespace octavo::cpu {

static_assert(kTileKeys <= std::numeric_limits<KeyMask>::digits);

/// One head's keys and values for a tile, from the cache or staged.
struct Operands {
  KeyRange range;
  Rows keys;
  Rows values;

  [[nodiscard]] Rows slice(const Rows& rows, KeyRange part) const {
    return {.at = rows.at + (part.begin - range.begin),
            .offset = rows.offset,
            .count = part.size(),
            .channels = rows.channels};
  }
};

/// Each step takes some of a tile's `keys`, and the panel's `scores` from the first of those on.
struct PanelSteps {
  [[nodiscard]] float* queries_of(int head, const Panel& panel) const {
    return work.queries +
           (rows.index_of(head, panel) * item.cohort->tile.panel_rows * work.key_stride);
  }

  void score(const Operands& tile, int head, const Panel& panel, KeyRange keys,
             float* scores) const {
    products.score(queries_of(head, panel), panel.rows, tile.slice(tile.keys, keys),
                   problem.score_scale(item.first_head + head), scores, prefetcher);
  }

  /// Turns the scores of all keys that the panel sees in a tile into weights. Returns a range that
  /// holds every key that is hidden from some row.
  KeyRange weigh(int head, const Panel& panel, KeyRange keys, float* scores) const {
    if (const auto& cap = problem.spec.variant.softcap)
      problem.kernels.cap_scores(scores, keys.size() * panel.width, *cap);
    if (const auto& slopes = problem.options.alibi_slopes)
      add_alibi(*slopes, head, panel, keys, scores);
    const KeyRange hidden = panel.sight.all.covers(keys) ? KeyRange{} : mask(panel, keys, scores);
    problem.kernels.softmax(scores, keys.size(), panel.width,
                            work.softmax[rows.index_of(head, panel)]);
    return hidden;
  }

  /// With `hidden` keys, PV may run query by query, so there can then be no `carry`.
  void add_values(const Operands& tile, int head, const Panel& panel, KeyRange keys,
                  const float* scores, KeyRange hidden, Carry carry = {}) const {
    const std::int64_t index = rows.index_of(head, panel);
    const auto accumulate = [&](int first, int count, const Rows& values) {
      products.accumulate(
          {.at = scores + first, .width = panel.width, .rows = count, .carry = carry}, values,
          work.softmax[index].rescale + first, results.sums(index, first), work.sum_stride,
          prefetcher);
    };
    const Rows values = tile.slice(tile.values, keys);
    if (hidden.empty() || products.are_finite(tile.slice(tile.values, hidden)))
      return accumulate(0, panel.rows, values);
    // 0 * NaN is NaN, so each query gets values of its own. The sums keep their order.
    rows.for_each_query(panel, [&](int first, int count, const Query& query) {
      RowList list;
      accumulate(first, count, copy_seen(values, visibility.seen(query.number, keys), list));
    });
  }

  const Problem& problem;
  const WorkItem& item;
  const Products& products;
  const Visibility& visibility;
  const Workspace& work;
  const TaskRows& rows;
  const Results& results;
  Prefetcher& prefetcher;

 private:
  [[nodiscard]] Rows copy_seen(const Rows& values, KeyMask seen, RowList& list) const {
    const int bytes = products.value_bytes(values.channels);
    for (int key = 0; key < values.count; ++key) {
      auto* const to = reinterpret_cast<std::byte*>(work.seen_values + (key * work.sum_stride));
      (seen >> key & 1) != 0 ? std::memcpy(to, values.at[key] + values.offset, bytes)
                             : std::memset(to, 0, bytes);
      list[key] = to;
    }
    list[values.count] = list[0];
    return {.at = list.data(), .offset = 0, .count = values.count, .channels = values.channels};
  }

  void add_alibi(const View& slopes, int head, const Panel& panel, KeyRange keys,
                 float* scores) const {
    if (problem.spec.shard.world > 1) return add_scattered_alibi(slopes, head, panel, keys, scores);
    Alibi alibi{};
    const int lanes = std::max(panel.width, problem.kernels.lanes);
    rows.for_each_row(head, panel, [&](int row, const Query& query, std::int64_t q_head) {
      std::int32_t offset = query.position - keys.begin;
      for (int lane = row; lane < lanes; lane += panel.width) {
        alibi.slope[lane] = float_at(slopes, q_head);
        alibi.offset[lane] = offset--;
      }
    });
    problem.kernels.add_alibi(scores, keys.size(), panel.width, alibi);
  }

  // A shard's keys do not stand at even steps, as the kernel needs.
  void add_scattered_alibi(const View& slopes, int head, const Panel& panel, KeyRange keys,
                           float* scores) const {
    std::array<std::int64_t, kTileKeys> positions;
    for (int key = 0; key < keys.size(); ++key)
      positions[key] = problem.spec.shard.position(keys.begin + key);
    rows.for_each_row(head, panel, [&](int row, const Query& query, std::int64_t q_head) {
      const float slope = float_at(slopes, q_head);
      for (int key = 0; key < keys.size(); ++key)
        scores[(key * panel.width) + row] -=
            slope * static_cast<float>(std::abs(query.position - positions[key]));
    });
  }

  [[nodiscard]] KeyRange mask(const Panel& panel, KeyRange keys, float* scores) const {
    KeyMask from_any = 0;
    rows.for_each_query(panel, [&](int first, int count, const Query& query) {
      KeyMask hidden = mask_of(keys, keys) & ~visibility.seen(query.number, keys);
      for (from_any |= hidden; hidden != 0; hidden &= hidden - 1) {
        std::fill_n(scores + (std::countr_zero(hidden) * panel.width) + first, count,
                    kMinusInfinity);
      }
    });
    return {.begin = keys.begin + std::countr_zero(from_any),
            .end = keys.begin + static_cast<int>(std::bit_width(from_any))};
  }
};

}  // namespace octavo::cpu
