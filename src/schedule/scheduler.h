// Cuts a step into tasks. The scheduler decides who computes what, and nothing about the result.
// It is written as prefix sums over the cohorts, so that a block of GPU threads can run it too.
#pragma once

#include <algorithm>
#include <cstdint>

#include "schedule/schedule.h"
#include "schedule/team.h"

namespace octavo {

/// What a task costs on a back end, in multiply-adds, and how far the scratch lets it be split.
struct Policy {
  /// A task that takes at most one in this many parts of a worker's share is never cut.
  float tasks_per_worker = 1;
  float start_cost = 0;
  /// No task is cut to less than this, which is worth waking a worker for.
  float least_cost = 0;
  /// Reading a key from memory takes as long as multiplying it with this many rows.
  float rows_per_load = 0;
  /// Reading a row's query and writing its output take as long as this many keys.
  float keys_per_row = 0;
  /// So do storing and merging a partial.
  float keys_per_partial = 0;
  /// Results of one row over one run that fit in the scratch.
  std::int64_t max_partials = 0;
  std::int32_t max_runs = 1;  ///< Of one cohort.

  /// Of `rows` rows of each of `heads` KV heads over `keys` keys.
  [[nodiscard]] OCTAVO_PORTABLE constexpr float cost(const AttentionLayer& spec, float rows,
                                                     float heads, float keys, bool split) const {
    const float overhead = rows * (keys_per_row + (split ? keys_per_partial : 0));
    return start_cost + (heads * static_cast<float>(spec.head_dim + spec.v_dim()) *
                         (((rows + rows_per_load) * keys) + overhead));
  }
};

/// Chooses how one cohort is cut.
class Cutter {
 public:
  OCTAVO_PORTABLE Cutter(const AttentionLayer& spec, const Policy& policy, Cohort& cohort)
      : spec_(spec), policy_(policy), cohort_(cohort) {}

  /// Makes the tasks as large as they can be, and returns the cost of all.
  OCTAVO_PORTABLE float leave_whole() {
    cohort_.runs.length = cohort_.runs.longest();
    cohort_.run_count = cohort_.runs.count();
    cohort_.heads_per_task = even_size(spec_.kv_heads, cohort_.tile.max_heads);
    return costs(cohort_).all;
  }

  [[nodiscard]] OCTAVO_PORTABLE float longest_task() const { return costs(cohort_).longest; }

  [[nodiscard]] OCTAVO_PORTABLE std::int64_t partials(const Cohort& cohort) const {
    return is_split(cohort) ? cohort.queries * spec_.q_heads * cohort.run_count : 0;
  }

  /// Cuts the tasks so that `workers`, which need not be whole, end them soonest. Keys come first,
  /// since a task with fewer heads or rows makes worse use of memory than its cost says. So each
  /// kind of cut must gain at least a part of the time.
  OCTAVO_PORTABLE void cut(float workers, std::int64_t most_partials) {
    Cohort best = cohort_;
    float soonest = duration(best, workers);
    const auto consider = [&](const Cohort& trial, float least_gain) {
      const float time = duration(trial, workers);
      if (time >= soonest * (1 - least_gain) || costs(trial).longest < policy_.least_cost) return;
      soonest = time;
      best = trial;
    };
    for (Cohort trial = best; trial.runs.length > 1;) {
      trial.runs.length /= 2;
      trial.run_count = trial.runs.count();
      if (partials(trial) > most_partials || trial.run_count > policy_.max_runs) break;
      consider(trial, /*least_gain=*/0.002F);
    }
    for (Cohort trial = best; trial.heads_per_task > 1;) {
      trial.heads_per_task = even_size(spec_.kv_heads, trial.heads_per_task * 3 / 4);
      consider(trial, /*least_gain=*/0.07F);
    }
    for (Cohort trial = best; trial.tile.rows > trial.tile.row_step;) {
      const std::int32_t steps = ceil_div(trial.tile.rows, trial.tile.row_step);
      trial.tile.rows = (steps - ceil_div(steps, 8)) * trial.tile.row_step;
      consider(trial, /*least_gain=*/0.02F);
    }
    cohort_ = best;
  }

 private:
  struct Costs {
    float all;
    float typical;  // Of a task with a whole tile and a whole run.
    float longest;
    float last_run;  // Of a task of the last run, if that alone is short, and else 0.
  };

  // The size of equal groups of `count` items, each group holding at most `most`.
  OCTAVO_PORTABLE static std::int32_t even_size(std::int64_t count, std::int32_t most) {
    const auto items = static_cast<std::int32_t>(count);
    return most >= items ? items : ceil_div(items, ceil_div(items, most));
  }

  OCTAVO_PORTABLE static bool is_split(const Cohort& cohort) {
    return cohort.run_count > 1 || !cohort.whole();
  }

  [[nodiscard]] OCTAVO_PORTABLE Costs costs(const Cohort& cohort) const {
    if (cohort.queries == 0) return {};
    const auto real = [](std::int64_t count) { return static_cast<float>(count); };
    const Cuts cuts(spec_, cohort);
    const float rows = real(cohort.queries * spec_.group());
    const float keys = real(cohort.mean_keys);
    const auto of_whole_tile = [&](float seen) {
      return policy_.cost(spec_, std::min(rows, real(cuts.tile_rows)), real(cohort.heads_per_task),
                          std::min(seen, real(cohort.runs.length) * real(cohort.grid.length)),
                          is_split(cohort));
    };
    const std::int64_t run_keys = std::int64_t{cohort.runs.length} * cohort.grid.length;
    const std::int64_t rest = cohort.mean_keys - ((cuts.runs - 1) * run_keys);
    return {.all = real(cuts.tasks()) * policy_.cost(spec_, rows / real(cuts.tiles),
                                                     real(spec_.kv_heads) / real(cuts.head_groups),
                                                     keys / real(cuts.runs), is_split(cohort)),
            .typical = of_whole_tile(keys),
            // Under a causal mask, the last row sees up to twice the mean.
            .longest = of_whole_tile(std::min(real(cohort.keys.size()), 2 * keys)),
            .last_run = cuts.runs > 1 && rest > 0 ? of_whole_tile(real(rest)) : 0};
  }

  // Tasks go in rounds. Workers differ in speed, so the last one ends a part of a task late.
  [[nodiscard]] OCTAVO_PORTABLE float duration(const Cohort& cohort, float workers) const {
    const Costs cost = costs(cohort);
    // Rounded up, but not for the last key of a run that is nearly empty.
    const auto in_rounds = [&](float work, float task) {
      return task * static_cast<float>(static_cast<std::int64_t>((work / workers / task) + 0.995F));
    };
    float rounds = in_rounds(cost.all, cost.typical);
    if (cost.last_run > 0) {  // Its tasks are short, and so are rounds of them alone.
      const std::int64_t tasks = Cuts(spec_, cohort).tasks() / cohort.run_count;
      const float last = cost.last_run * static_cast<float>(tasks);
      rounds = std::min(rounds,
                        in_rounds(cost.all - last, cost.typical) + in_rounds(last, cost.last_run));
    }
    rounds = std::max(rounds, cost.all / workers);
    return std::max(cost.longest, rounds) + (cost.longest / 6);
  }

  const AttentionLayer& spec_;
  const Policy& policy_;
  Cohort& cohort_;
};

/// Cuts the cohorts into tasks for the step's workers, and numbers those, the longest first. A
/// cohort may have no queries. Uncut, the cohorts' partials must fit. A Team of several threads
/// needs each member to have one cohort.
template <class Team = Alone>
OCTAVO_PORTABLE Totals cut_into_tasks(const AttentionLayer& spec, const Step& step,
                                      const Schedule& schedule, const Policy& policy) {
  constexpr int kWaves = 6;
  const std::int64_t count = step.header->cohorts;
  const auto workers = static_cast<float>(step.header->workers);
  const auto cutter = [&](std::int64_t i) { return Cutter(spec, policy, schedule.cohorts[i]); };
  const auto ignore = [](std::int64_t, auto) {};
  const double total =
      Team::scan(count, [&](std::int64_t i) { return double{cutter(i).leave_whole()}; }, ignore);
  const auto partials = [&](std::int64_t i) { return cutter(i).partials(schedule.cohorts[i]); };
  const auto spare = static_cast<double>(policy.max_partials - Team::scan(count, partials, ignore));
  const auto most_partials = [&](std::int64_t i) {
    const Cohort& cohort = schedule.cohorts[i];
    return cohort.queries * spec.q_heads * (cohort.runs.segments.end - cohort.runs.segments.begin);
  };
  const bool all_fit = Team::scan(count, most_partials, ignore) <= policy.max_partials;
  const auto even_share = static_cast<float>(total) / workers;

  Team::for_each(count, [&](std::int64_t i) {
    Cohort& cohort = schedule.cohorts[i];
    float longest = cutter(i).longest_task();
    if (workers > 1 && longest > policy.least_cost &&
        longest * policy.tasks_per_worker > even_share) {
      // Each cohort gets its share of the workers, and of the scratch if that is short. One with
      // nearly all of the work counts on all workers, as the others' tasks follow its own.
      const double share = cutter(i).leave_whole() / total;
      cutter(i).cut(
          share > 0.9 ? workers : workers * static_cast<float>(share),
          all_fit ? most_partials(i) : partials(i) + static_cast<std::int64_t>(spare * share));
      longest = cutter(i).longest_task();
    }
    for (cohort.wave = 0; cohort.wave + 1 < kWaves && (longest *= 2) < even_share;) ++cohort.wave;
    Member* const members = schedule.members + cohort.first_member;
    cohort.first_run = members->runs;
    for (int m = 0; m < cohort.members; ++m) members[m].runs += cohort.run_count;
  });

  for (std::int32_t wave = 0, placed = 0; placed < count; ++wave) {
    const auto is_due = [&](std::int64_t i) { return int{schedule.cohorts[i].wave == wave}; };
    placed += Team::scan(count, is_due, [&](std::int64_t i, std::int32_t before) {
      if (is_due(i) != 0) schedule.turns[placed + before].cohort = i;
    });
  }

  const auto split_rows = [&](std::int64_t i) {
    const Member& member = schedule.members[i];
    const std::int64_t queries = step.sequences[member.sequence].lengths.query_len;
    return static_cast<std::int32_t>(member.split() ? queries * spec.q_heads : 0);
  };
  Team::scan(
      step.header->sequences,
      [&](std::int64_t i) { return split_rows(i) * schedule.members[i].runs; },
      [&](std::int64_t i, std::int32_t before) { schedule.members[i].first_partial = before; });
  return {.tasks = Team::scan(
              count,
              [&](std::int64_t i) {
                return Cuts(spec, schedule.cohorts[schedule.turns[i].cohort]).tasks();
              },
              [&](std::int64_t i, std::int64_t before) { schedule.turns[i].first_task = before; }),
          .split_rows = Team::scan(step.header->sequences, split_rows,
                                   [&](std::int64_t i, std::int32_t before) {
                                     schedule.members[i].first_split_row = before;
                                   })};
}

}  // namespace octavo
