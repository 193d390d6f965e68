#include "backends/cpu/attention/driver.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/cpu/attention/panel_steps.h"
#include "backends/cpu/attention/results.h"
#include "backends/cpu/attention/tiling.h"
#include "backends/cpu/attention/workspace.h"
#include "backends/cpu/lookahead.h"
#include "backends/cpu/pages.h"
#include "base/access.h"
#include "schedule/key_list.h"

namespace octavo::cpu {
namespace {

// A slab is at most the size of a small L1, unless that would leave the kernels too few keys.
constexpr std::int64_t kSlabBytes = 32 << 10;
constexpr int kMinSlabKeys = kMaxLanes;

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
        pages_(problem.step.table, sequence_.index, problem.k_cache, problem.v_cache, spec_.latent,
               item.heads, choose_walk()),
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
    if (spec_.sparse() && !keys.empty())
      pages_.follow(list, problem_.lists, keys, item_.first_head, work_.listed_rows);
    KeyAddresses* tile = tiles_.data();
    KeyAddresses* next = tile + 1;
    pages_.locate(keys, cohort_.grid.origin, *tile);
    ahead_.start(*tile, slab_keys_);
    prepare(!keys.empty());
    if (!keys.empty()) start_on_even_key(*tile);

    const SegmentRange segments = cohort_.grid.touching(keys);
    FoldTree tree(segments.begin);
    for (std::int32_t segment = segments.begin;;) {
      results_.begin_segment();
      while (!(tile->keys & cohort_.grid.keys({segment, segment + 1})).empty()) {
        pages_.locate({.begin = tile->keys.end, .end = keys.end}, cohort_.grid.origin, *next);
        pages_.walk == Walk::kSlabs ? attend_in_slabs(*tile, *next) : attend_by_head(*tile, *next);
        std::swap(tile, next);
      }
      if (++segment == segments.end) break;
      results_.end_segment(tree.folds_before(segment));
    }
    results_.deliver();
  }

 private:
  // QK can prefetch what PV reads, and PV the next keys, if neither stages its tile and both take
  // about as long.
  [[nodiscard]] Walk choose_walk() const {
    if (spec_.latent || k_dim_ != v_dim_ || steps_in_qk_alone() || products_.stage_keys != nullptr)
      return Walk::kBoth;
    if (heads_lie_together(problem_.k_cache, problem_.v_cache)) return Walk::kSlabs;
    return rows_.panels.size() == 1 ? Walk::kAlternate : Walk::kBoth;
  }

  [[nodiscard]] int choose_slab_keys() const {
    if (!products_.carries) return kTileKeys;
    const std::uint64_t fitting = kSlabBytes / (item_.heads * pages_.k.row);
    return std::clamp(static_cast<int>(std::bit_floor(fitting)), kMinSlabKeys, kTileKeys);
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
                       panel.width, steps_.queries_of(head, panel));
      }
      first += rows;
    }
  }

  [[nodiscard]] bool steps_in_qk_alone() const {
    return is_wide(shape_) || rows_.panels.size() > kMaxSteppingPanels;
  }

  // Of one key, what one panel loads in the kernels that step the prefetcher.
  [[nodiscard]] int stepping_bytes() const {
    return (steps_in_qk_alone() || pages_.walk != Walk::kBoth ? k_dim_ : k_dim_ + v_dim_) *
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

  [[nodiscard]] Operands operands_of(const KeyAddresses& tile, int head) const {
    const std::int64_t kv_head = item_.first_head + head;
    const int count = tile.keys.size();
    Operands operands{.range = tile.keys,
                      .keys = {tile.k.data(), kv_head * pages_.k.head, count, k_dim_,
                               static_cast<int>(spec_.latent_dim())},
                      .values = {tile.v.data(), kv_head * pages_.v.head, count, v_dim_}};
    // A latent's values lie with its keys, and `tile.v` has any scales that lie apart.
    if (spec_.latent) {
      operands.keys.scales = operands.values.scales = tile.v.data();
      operands.values.at = tile.k.data();
    }
    return operands;
  }

  // The keys of a tile that some row of the panel sees.
  [[nodiscard]] KeyRange seen_by(const Panel& panel, const KeyAddresses& tile) const {
    KeyRange keys = tile.keys & panel.sight.any;
    if (!keys.empty()) keys.begin = even_key(keys.begin);
    return keys;
  }

  void attend_by_head(const KeyAddresses& tile, const KeyAddresses& next) {
    for (int head = 0; head < item_.heads; ++head) {
      ahead_.begin(tile, next, head);
      Operands operands = operands_of(tile, head);
      stage_tile(operands);
      for (const Panel& panel : rows_.panels) {
        const KeyRange keys = seen_by(panel, tile);
        if (keys.empty()) continue;
        steps_.score(operands, head, panel, keys, work_.scores);
        const KeyRange hidden = steps_.weigh(head, panel, keys, work_.scores);
        ahead_.turn();
        steps_.add_values(operands, head, panel, keys, work_.scores, hidden);
      }
    }
  }

  // All heads take a slab of K while the next slab is fetched. After the softmax, V goes likewise.
  void attend_in_slabs(const KeyAddresses& tile, const KeyAddresses& next) {
    const auto sees_all = [&](const Panel& panel) { return panel.sight.all.covers(tile.keys); };
    const int size = std::ranges::all_of(rows_.panels, sees_all) ? slab_keys_ : kTileKeys;
    const int last = (tile.keys.size() - 1) / size * size;
    // Calls `step(operands, head, panel, keys, scores)` for each panel that sees keys of the slab.
    const auto for_each_panel = [&](int first, int count, const auto& step) {
      const KeyRange slab{tile.keys.begin + first, tile.keys.begin + first + count};
      for (int head = 0; head < item_.heads; ++head) {
        const Operands operands = operands_of(tile, head);
        for (const Panel& panel : rows_.panels) {
          float* const scores = work_.scores + (rows_.index_of(head, panel) * kNarrowScoreFloats);
          if (const KeyRange keys = seen_by(panel, tile) & slab; !keys.empty())
            step(operands, head, panel, keys, scores + (first * panel.width));
        }
      }
    };

    for (int first = 0; first <= last; first += size) {
      first < last ? ahead_.fetch_keys(tile, first + size, size)
                   : ahead_.fetch_values(tile, 0, size);
      for_each_panel(first, size, [&](const auto&... slab) { steps_.score(slab...); });
    }
    std::array<KeyRange, kMaxSteppingPanels> hidden;
    for_each_panel(
        0, kTileKeys,
        [&](const Operands&, int head, const Panel& panel, KeyRange keys, float* scores) {
          hidden[rows_.index_of(0, panel)] = steps_.weigh(head, panel, keys, scores);
        });
    for (int first = 0; first <= last; first += size) {
      first < last ? ahead_.fetch_values(tile, first + size, size)
                   : ahead_.fetch_keys(next, 0, slab_keys_);
      for_each_panel(
          first, size,
          [&](const Operands& operands, int head, const Panel& panel, KeyRange keys,
              const float* scores) {
            float* const carry =
                work_.carry + (rows_.index_of(head, panel) * kNarrowPanelRows * work_.sum_stride);
            steps_.add_values(
                operands, head, panel, keys, scores, hidden[rows_.index_of(0, panel)],
                {.resume = first > 0 ? carry : nullptr, .suspend = first < last ? carry : nullptr});
          });
    }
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
  const int slab_keys_ = choose_slab_keys();
  Lookahead ahead_;
  const PanelSteps steps_{problem_, item_, products_, visibility_,
                          work_,    rows_, results_,  ahead_.prefetcher};
  std::array<KeyAddresses, 2> tiles_;
  RowList staged_keys_;
  RowList staged_values_;
};

}  // namespace

void attend(const Problem& problem, const WorkItem& item, std::byte* workspace) {
  Driver(problem, item, workspace).run();
}

}  // namespace octavo::cpu
