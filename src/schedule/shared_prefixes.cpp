#include "schedule/shared_prefixes.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "schedule/table_rows.h"

namespace octavo {
namespace {

// A sequence that is looking for others.
struct Seeker {
  [[nodiscard]] bool may_share(std::int32_t segment) const { return segment < seen.end; }

  // Sequences can share only if their runs are the same up to the first shared one.
  [[nodiscard]] auto start() const {
    return std::tuple(grid.origin, needed.begin, seen.begin, first_page);
  }

  SegmentGrid grid;
  SegmentRange needed;
  SegmentRange seen;  // Those that all of its queries see wholly.
  std::int32_t first_page;
  std::int32_t table_row;
  std::int32_t sequence;
  std::int32_t queries;
  std::int32_t own_from;  // The segment after its last shared one, or 0.
};

std::int32_t count_runs(SegmentRange segments, bool open_end) {
  Runs runs{.segments = segments, .open_begin = 0, .open_end = open_end};
  runs.length = runs.longest();
  return runs.count();
}

class Finder {
 public:
  Finder(const AttentionLayer& spec, const Step& step, const View& table, const Schedule& schedule,
         const Sharing& sharing)
      : spec_(spec),
        step_(step),
        table_(table),
        schedule_(schedule),
        sharing_(sharing),
        // The seekers borrow the memory of the turns, which are written later.
        seekers_(reinterpret_cast<Seeker*>(schedule.turns), step.header->sequences) {
    static_assert(sizeof(Seeker) <= kCohortsPerSequence * sizeof(Turn));
  }

  void run() {
    for (std::int32_t i = 0; Seeker& seeker : seekers_) seeker = seeker_of(i++);
    const std::span<Seeker> hopeful(
        seekers_.begin(), std::partition(seekers_.begin(), seekers_.end(), [](const Seeker& s) {
          return s.may_share(s.seen.begin);
        }));
    for_each_class(
        hopeful, [](const Seeker& a, const Seeker& b) { return a.start() < b.start(); },
        [&](std::span<Seeker> group) { branch(group, group[0].seen.begin); });
    // The cohorts so far are the queue of a walk through the tree of prefixes.
    for (std::int64_t i = 0; i < count_; ++i) {
      const Cohort& cohort = schedule_.cohorts[i];
      branch(seekers_.subspan(cohort.first_member, cohort.members), cohort.runs.segments.end);
    }
    write_members();
  }

 private:
  [[nodiscard]] Visibility visibility(std::int32_t sequence) const {
    return step_.visibility(step_.sequences[sequence], spec_.listing);
  }

  [[nodiscard]] Seeker seeker_of(std::int32_t index) const {
    const Sequence& sequence = step_.sequences[index];
    const std::int32_t queries = sequence.lengths.query_len;
    Seeker seeker{};
    seeker.table_row = sequence.index;
    seeker.sequence = index;
    seeker.queries = queries;
    const std::int32_t length = sharing_.segment_keys;
    if (seekers_.size() == 1 || spec_.sparse() || sequence.lengths.kv_len < length ||
        queries * spec_.group() >= sharing_.full_rows)
      return seeker;
    const auto [any, all] = visibility(index).sight(0, queries - 1);
    if (all.size() < length) return seeker;
    const std::int32_t origin = local_keys(spec_.shard, 0, sequence.lengths.kv_start).end;
    seeker.grid = {.origin = origin, .length = length};
    seeker.needed = seeker.grid.touching(any);
    // Before the shared segments, there is room for the one in which a window starts.
    const std::int32_t first = ceil_div(all.begin - origin, length);
    if (first > seeker.needed.begin + 1) return seeker;
    seeker.seen = {.begin = first, .end = (all.end - origin) / length};
    if (seeker.may_share(first)) {
      seeker.first_page = static_cast<std::int32_t>(
          integer_at(table_, sequence.index, columns(seeker, first).first));
    }
    return seeker;
  }

  [[nodiscard]] Columns columns(const Seeker& seeker, std::int32_t segment) const {
    return columns_of(seeker.grid.keys({segment, segment + 1}), spec_.block_size);
  }

  // Sorts the group, and calls `body` for each two or more of it that are equal.
  template <class Less, class Body>
  static void for_each_class(std::span<Seeker> group, const Less& less, const Body& body) {
    if (!std::is_sorted(group.begin(), group.end(), less))
      std::sort(group.begin(), group.end(), less);
    for (auto first = group.begin(); first != group.end();) {
      const auto last =
          std::find_if(first + 1, group.end(), [&](const Seeker& s) { return less(*first, s); });
      if (last - first > 1) body(std::span(first, last));
      first = last;
    }
  }

  // Finds those of a group that go on together from `segment`.
  void branch(std::span<Seeker> group, std::int32_t segment) {
    const Columns pages = columns(group[0], segment);
    const auto less = [&](const Seeker& a, const Seeker& b) {
      if (rows_agree(table_, a.table_row, b.table_row, pages)) return false;
      for (std::int64_t column = pages.first;; ++column) {
        const std::int64_t own = integer_at(table_, a.table_row, column);
        const std::int64_t other = integer_at(table_, b.table_row, column);
        if (own != other) return own < other;
      }
    };
    const auto ended = std::partition(group.begin(), group.end(),
                                      [&](const Seeker& s) { return s.may_share(segment); });
    for_each_class({group.begin(), ended}, less,
                   [&](std::span<Seeker> same) { share(same, segment); });
  }

  // Makes a cohort of a group that has the same pages in segment `begin`, as far as they agree.
  void share(std::span<Seeker> group, std::int32_t begin) {
    if (count_ == std::ssize(seekers_)) return;
    const Seeker& leader = group[0];
    std::int32_t end = begin + 1;
    for (; leader.may_share(end); ++end) {
      const Columns pages = columns(leader, end);
      const auto follows = [&](const Seeker& s) {
        return s.may_share(end) && rows_agree(table_, leader.table_row, s.table_row, pages);
      };
      if (!std::all_of(group.begin() + 1, group.end(), follows)) break;
    }
    // A prefix that ends on a rounder number has fewer runs.
    while (end > begin && !reserve_partials(group, {begin, end})) end &= end - 1;
    if (end <= begin) return;
    Cohort cohort{.first_member = static_cast<std::int32_t>(group.data() - seekers_.data()),
                  .members = static_cast<std::int32_t>(group.size()),
                  .keys = leader.grid.keys({begin, end}),
                  .grid = leader.grid,
                  .runs = {.segments = {begin, end}, .open_begin = 0, .open_end = 0}};
    cohort.mean_keys = cohort.keys.size();
    for (Seeker& seeker : group) {
      cohort.queries += seeker.queries;
      seeker.own_from = end;
    }
    schedule_.cohorts[count_++] = cohort;
  }

  bool reserve_partials(std::span<const Seeker> group, SegmentRange shared) {
    const std::int32_t shared_runs = count_runs(shared, false);
    std::int64_t wanted = partials_;
    for (const Seeker& s : group) {
      // Its runs that are already counted. A first share may also add one before the shared keys.
      const std::int32_t before = s.own_from > 0 ? count_runs({shared.begin, s.needed.end}, true)
                                                 : s.needed.begin - s.seen.begin;
      wanted += s.queries * spec_.q_heads *
                (shared_runs + count_runs({shared.end, s.needed.end}, true) - before);
    }
    if (wanted > sharing_.max_partials) return false;
    partials_ = wanted;
    return true;
  }

  // A member's own keys come before its shared cohorts if a window starts there, and else after.
  void write_members() {
    const auto has_lead = [](const Seeker& s) {
      return s.own_from > 0 && s.needed.begin < s.seen.begin;
    };
    const std::span shared(schedule_.cohorts + std::ranges::count_if(seekers_, has_lead), count_);
    std::copy_backward(schedule_.cohorts, schedule_.cohorts + count_, shared.end());
    Cohort* lead = schedule_.cohorts;
    Cohort* next = shared.data() + shared.size();
    for (std::int32_t m = 0, queries = 0; const Seeker& seeker : seekers_) {
      schedule_.members[m] = {.sequence = seeker.sequence, .first_query = queries};
      queries += seeker.queries;
      const Cohort whole = cohort_of(m++, visibility(seeker.sequence), sharing_.segment_keys);
      if (has_lead(seeker)) *lead++ = part_of(whole, {seeker.needed.begin, seeker.seen.begin});
      if (seeker.own_from == 0) {
        *next++ = whole;
      } else if (seeker.own_from < seeker.needed.end) {
        *next++ = part_of(whole, {seeker.own_from, seeker.needed.end});
      }
    }
    for (const Cohort& cohort : shared) {
      for (Member& member :
           std::span(schedule_.members + cohort.first_member + 1, cohort.members - 1)) {
        if (member.common.empty()) member.common.begin = cohort.keys.begin;
        member.common.end = cohort.keys.end;
      }
    }
    step_.header->cohorts = next - schedule_.cohorts;
  }

  static Cohort part_of(Cohort cohort, SegmentRange segments) {
    cohort.keys = cohort.keys & cohort.grid.keys(segments);
    cohort.mean_keys = cohort.keys.size();
    cohort.runs = {.segments = segments,
                   .open_begin = 0,
                   .open_end = segments.end == cohort.runs.segments.end};
    return cohort;
  }

  const AttentionLayer& spec_;
  const Step& step_;
  const View& table_;
  const Schedule& schedule_;
  const Sharing& sharing_;
  std::span<Seeker> seekers_;
  std::int64_t count_ = 0;  // Of shared cohorts.
  std::int64_t partials_ = 0;
};

}  // namespace

void find_cohorts(const AttentionLayer& spec, const Step& step, const View& table,
                  const Schedule& schedule, const Sharing& sharing) {
  Finder(spec, step, table, schedule, sharing).run();
}

}  // namespace octavo
