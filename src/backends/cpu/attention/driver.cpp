#include "backends/cpu/attention/driver.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <span>

#include "backends/cpu/attention/results.h"
#include "backends/cpu/attention/tiling.h"
#include "backends/cpu/attention/workspace.h"
#include "backends/cpu/lookahead.h"
#include "backends/cpu/pages.h"
#include "base/access.h"
#include "schedule/key_list.h"

namespace octavo::cpu {
namespace {

static_assert(kTileKeys <= std::numeric_limits<KeyMask>::digits);

// One head's keys and values for a tile, from the cache or staged.
struct Operands {
  KeyRange range;
  Rows keys;
  Rows values;
  float scale;

  [[nodiscard]] Rows slice(const Rows& rows, KeyRange part) const {
    return {.at = rows.at + (part.begin - range.begin),
            .offset = rows.offset,
            .count = part.size(),
            .channels = rows.channels};
  }
};

class Driver {
 public:
  Driver(const Problem& problem, const WorkItem& item, std::byte* memory)
      : problem_(problem),
        spec_(problem.spec),
        item_(item),
        cohort_(*item.cohort),
        sequence_(
            problem.host.sequences[problem.host.schedule.members[cohort_.first_member].sequence]),
        shape_(cohort_.tile),
        kernels_(problem.kernels),
        products_(is_wide(shape_)                ? kernels_.wide
                  : item.rows > kNarrowPanelRows ? kernels_.narrow
                                                 : kernels_.single),
        work_(spec_, problem.step.plan.limits, memory),
        rows_(problem.host, item, spec_.group(), work_),
        results_(problem, item, rows_, work_),
        pages_(
            problem.step.table, sequence_.index, problem.k_cache, problem.v_cache, spec_.latent,
            item.heads,
            &products_ == &kernels_.single && products_.stage_keys == nullptr && k_dim_ == v_dim_),
        ahead_(pages_, item.first_head, item.heads, std::ssize(rows_.panels) * stepping_bytes(),
               steps_in_qk_alone()) {}

  void run() {
    // A sparse token's list becomes its sequence.
    KeyList list;
    if (spec_.sparse()) {
      list = read_list(spec_.listing, problem_.lists, problem_.host, sequence_,
                       work_.tokens[0].number, item_.first_head, work_.list);
      visibility_.lengths.kv_len = list.length;
    }
    const KeyRange keys = sight(0, item_.rows).any & cohort_.grid.keys(cohort_.runs[item_.run]);
    prepare(!keys.empty());
    if (spec_.sparse() && !keys.empty())
      pages_.follow(list, problem_.lists, keys, item_.first_head, work_.listed_rows);
    KeyAddresses* tile = tiles_.data();
    KeyAddresses* next = tile + 1;
    pages_.locate(keys, cohort_.grid.origin, *tile);
    if (!keys.empty()) start_on_even_key(*tile);

    const SegmentRange segments = cohort_.grid.touching(keys);
    FoldTree tree(segments.begin);
    for (std::int32_t segment = segments.begin;;) {
      results_.begin_segment();
      while (!(tile->keys & cohort_.grid.keys({segment, segment + 1})).empty()) {
        pages_.locate({.begin = tile->keys.end, .end = keys.end}, cohort_.grid.origin, *next);
        for (int head = 0; head < item_.heads; ++head) {
          ahead_.begin(*tile, *next, head);
          attend_tile(*tile, head);
        }
        std::swap(tile, next);
      }
      if (++segment == segments.end) break;
      results_.end_segment(tree.folds_before(segment));
    }
    results_.deliver();
  }

 private:
  [[nodiscard]] float* queries_of(std::int64_t panel) const {
    return work_.queries + (panel * shape_.panel_rows * work_.key_stride);
  }

  // Of some of the task's rows.
  [[nodiscard]] Sight sight(int first, int rows) const {
    if (cohort_.members > 1) return {.any = cohort_.keys, .all = cohort_.keys};
    return sight_of_rows(spec_, visibility_, item_.first_row + first, rows);
  }

  // Some instructions multiply two keys at once, so a key must always have the same partner.
  [[nodiscard]] std::int32_t even_key(std::int32_t key) const {
    return key - ((key - cohort_.grid.origin) & 1);
  }

  // No row sees the key that this adds, and its page may be gone. Its partner stands in for it.
  void start_on_even_key(KeyAddresses& tile) const {
    if (even_key(tile.keys.begin) == tile.keys.begin) return;
    for (RowList* rows : {&tile.k, &tile.v}) std::shift_right(rows->begin(), rows->end(), 1);
    --tile.keys.begin;
  }

  void prepare(bool has_keys) {
    for (int first = 0; Panel& panel : rows_.panels) {
      const int rows = std::min(shape_.panel_rows, item_.rows - first);
      panel = {.first_row = first,
               .rows = rows,
               .width = panel_width(kernels_, shape_, rows),
               .sight = sight(first, rows)};
      for (int head = 0; has_keys && head < item_.heads; ++head) {
        std::array<const std::byte*, kMaxPanelRows> queries;
        rows_.for_each_row(head, panel, [&](int row, const Query& query, std::int64_t q_head) {
          queries[row] = address(problem_.q, query.token, q_head);
        });
        products_.pack(stage(products_.stage_queries,
                             {.at = queries.data(), .offset = 0, .count = rows, .channels = k_dim_},
                             work_.staged_keys, work_.key_stride, staged_keys_),
                       panel.width, queries_of(rows_.index_of(head, panel)));
      }
      first += rows;
    }
  }

  [[nodiscard]] bool steps_in_qk_alone() const {
    return is_wide(shape_) || rows_.panels.size() > 3;
  }

  // Of one key, what one panel loads in the kernels that step the prefetcher.
  [[nodiscard]] int stepping_bytes() const {
    return (steps_in_qk_alone() || pages_.alternate ? k_dim_ : k_dim_ + v_dim_) *
           products_.stepping_bytes;
  }

  void stage_tile(Operands& tile) {
    tile.keys =
        stage(products_.stage_keys, tile.keys, work_.staged_keys, work_.key_stride, staged_keys_);
    if (spec_.latent && products_.stage_keys == products_.stage_values) {
      tile.values = tile.keys;
      tile.values.channels = v_dim_;
    } else {
      tile.values = stage(products_.stage_values, tile.values, work_.staged_values,
                          work_.value_stride, staged_values_);
    }
  }

  void attend_tile(const KeyAddresses& tile, int head) {
    const std::int64_t kv_head = item_.first_head + head;
    const int count = tile.keys.size();
    Operands operands{.range = tile.keys,
                      .keys = {tile.k.data(), kv_head * pages_.k.head, count, k_dim_,
                               static_cast<int>(spec_.latent_dim())},
                      .values = {tile.v.data(), kv_head * pages_.v.head, count, v_dim_},
                      .scale = problem_.score_scale(kv_head)};
    // A latent's values lie with its keys, and `tile.v` has any scales that lie apart.
    if (spec_.latent) {
      operands.keys.scales = operands.values.scales = tile.v.data();
      operands.values.at = tile.k.data();
    }
    stage_tile(operands);
    for (const Panel& panel : rows_.panels) attend_panel(operands, head, panel);
  }

  void attend_panel(const Operands& tile, int head, const Panel& panel) {
    KeyRange keys = tile.range & panel.sight.any;
    if (keys.empty()) return;
    keys.begin = even_key(keys.begin);
    const std::int64_t index = rows_.index_of(head, panel);
    SoftmaxState& state = work_.softmax[index];

    products_.score(queries_of(index), panel.rows, tile.slice(tile.keys, keys), tile.scale,
                    work_.scores, ahead_.prefetcher);
    if (const auto& cap = spec_.variant.softcap)
      kernels_.cap_scores(work_.scores, keys.size() * panel.width, *cap);
    if (const auto& slopes = problem_.options.alibi_slopes) add_alibi(*slopes, head, panel, keys);
    const KeyRange hidden = panel.sight.all.covers(keys) ? KeyRange{} : mask(panel, keys);
    kernels_.softmax(work_.scores, keys.size(), panel.width, state);

    const auto accumulate = [&](int first, int rows, const Rows& values) {
      products_.accumulate({.at = work_.scores + first, .width = panel.width, .rows = rows}, values,
                           state.rescale + first, results_.sums(index, first), work_.sum_stride,
                           ahead_.prefetcher);
    };
    ahead_.turn();
    const Rows values = tile.slice(tile.values, keys);
    if (hidden.empty() || products_.are_finite(tile.slice(tile.values, hidden)))
      return accumulate(0, panel.rows, values);
    // 0 * NaN is NaN, so each query gets values of its own. The sums keep their order.
    rows_.for_each_query(panel, [&](int first, int rows, const Query& query) {
      RowList list;
      accumulate(first, rows, copy_seen(values, visibility_.seen(query.number, keys), list));
    });
  }

  [[nodiscard]] Rows copy_seen(const Rows& values, KeyMask seen, RowList& list) const {
    const int bytes = products_.value_bytes(values.channels);
    for (int key = 0; key < values.count; ++key) {
      auto* const to = reinterpret_cast<std::byte*>(work_.seen_values + (key * work_.sum_stride));
      (seen >> key & 1) != 0 ? std::memcpy(to, values.at[key] + values.offset, bytes)
                             : std::memset(to, 0, bytes);
      list[key] = to;
    }
    list[values.count] = list[0];
    return {.at = list.data(), .offset = 0, .count = values.count, .channels = values.channels};
  }

  void add_alibi(const View& slopes, int head, const Panel& panel, KeyRange keys) const {
    if (spec_.shard.world > 1) return add_scattered_alibi(slopes, head, panel, keys);
    Alibi alibi{};
    const int lanes = std::max(panel.width, kernels_.lanes);
    rows_.for_each_row(head, panel, [&](int row, const Query& query, std::int64_t q_head) {
      std::int32_t offset = query.position - keys.begin;
      for (int lane = row; lane < lanes; lane += panel.width) {
        alibi.slope[lane] = float_at(slopes, q_head);
        alibi.offset[lane] = offset--;
      }
    });
    kernels_.add_alibi(work_.scores, keys.size(), panel.width, alibi);
  }

  // A shard's keys do not stand at even steps, as the kernel needs.
  void add_scattered_alibi(const View& slopes, int head, const Panel& panel, KeyRange keys) const {
    std::array<std::int64_t, kTileKeys> positions;
    for (int key = 0; key < keys.size(); ++key)
      positions[key] = spec_.shard.position(keys.begin + key);
    rows_.for_each_row(head, panel, [&](int row, const Query& query, std::int64_t q_head) {
      const float slope = float_at(slopes, q_head);
      for (int key = 0; key < keys.size(); ++key)
        work_.scores[(key * panel.width) + row] -=
            slope * static_cast<float>(std::abs(query.position - positions[key]));
    });
  }

  // Returns a range that holds every key that is hidden from some row.
  [[nodiscard]] KeyRange mask(const Panel& panel, KeyRange keys) const {
    KeyMask from_any = 0;
    rows_.for_each_query(panel, [&](int first, int rows, const Query& query) {
      KeyMask hidden = mask_of(keys, keys) & ~visibility_.seen(query.number, keys);
      for (from_any |= hidden; hidden != 0; hidden &= hidden - 1) {
        std::fill_n(work_.scores + (std::countr_zero(hidden) * panel.width) + first, rows,
                    kMinusInfinity);
      }
    });
    return {.begin = keys.begin + std::countr_zero(from_any),
            .end = keys.begin + static_cast<int>(std::bit_width(from_any))};
  }

  const Problem& problem_;
  const AttentionLayer& spec_;
  const WorkItem& item_;
  const Cohort& cohort_;
  const Sequence& sequence_;  // The first member's, whose table serves for all.
  const TileShape& shape_;
  const Kernels& kernels_;
  const Products& products_;
  const int k_dim_ = static_cast<int>(spec_.head_dim);
  const int v_dim_ = static_cast<int>(spec_.v_dim());
  Visibility visibility_ = problem_.host.visibility(sequence_);
  const Workspace work_;
  const TaskRows rows_;
  Results results_;
  Pages pages_;

  Lookahead ahead_;
  std::array<KeyAddresses, 2> tiles_;
  RowList staged_keys_;
  RowList staged_values_;
};

}  // namespace

void attend(const Problem& problem, const WorkItem& item, std::byte* workspace) {
  Driver(problem, item, workspace).run();
}

}  // namespace octavo::cpu
