// bind, on the device. What the host would refuse of a batch, these kernels report and leave out.

#include "backends/cuda/arguments.h"
#include "backends/cuda/indexer.h"
#include "backends/cuda/kernels/claims.h"
#include "backends/cuda/kernels/team.h"
#include "backends/cuda/task.h"
#include "backends/cuda/tiling.h"
#include "schedule/batch_reader.h"

namespace octavo::cuda {
namespace {

struct Tally : TeamBody<TallyArguments, 256> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const DeviceStep& step = call.step;
    const std::int32_t count = call.batch.sequences;
    Threads::for_each(1, [&](std::int64_t) {
      *step.header = {
          .seal = step.seal, .sequences = count, .cohorts = count, .workers = step.workers};
    });
    const BatchReader<Threads> reader{{step.header}, step, call.batch};
    reader.find_tokens(
        [&](const Sequence& sequence) { step.sequences[sequence.index] = sequence; });
    const std::int32_t tokens =
        Threads::sum(count, [&](std::int64_t i) { return step.sequences[i].lengths.query_len; });
    if (ptx::thread_index() == 0) step.header->tokens = tokens;
  }
};

// A block reads one sequence.
struct Read : TeamBody<ReadArguments, 256> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const DeviceStep& step = call.step;
    Sequence sequence = step.sequences[ptx::block_index()];
    const bool live = BatchReader<Threads>{{step.header}, step, call.batch}.read(sequence);
    if (live && step.columns > 0) copy_pages(step, call.batch.block_table, sequence);
    Threads::for_each(sequence.lengths.query_len, [&](std::int64_t query) {
      step.owners[sequence.first_token + query] = live ? sequence.index : -1;
    });
    if (!live) sequence.lengths = {};
    if (ptx::thread_index() == 0) step.sequences[sequence.index] = sequence;
  }

  // Kernels then see only checked pages, and the table may move. Which pages a list leads to is
  // known only when it comes, so a sparse step keeps them all.
  OCTAVO_DEVICE static void copy_pages(const DeviceStep& step, const View& table,
                                       const Sequence& sequence) {
    const Paging& paging = step.paging;
    const KeyRange keys = paging.listed ? local_keys(paging.shard, 0, sequence.lengths.kv_len)
                                        : step.visibility(sequence).needed();
    const std::int64_t first = keys.begin / paging.block_size;
    Threads::for_each(
        keys.empty() ? 0 : ceil_div<std::int64_t>(keys.end, paging.block_size) - first,
        [&](std::int64_t i) {
          const std::int64_t page = integer_at(table, sequence.index, first + i);
          step.pages[(sequence.index * step.columns) + first + i] =
              page >= 0 && page < step.num_blocks ? static_cast<std::int32_t>(page) : -1;
        });
  }
};

// Takes its slot from every token that shares one, so that append stores none of them.
template <class Threads>
OCTAVO_DEVICE void mark_shared_slots(const DeviceStep& step) {
  const std::int32_t tokens = step.header->tokens;
  const ClaimTable claims(Threads{}, step.claims, tokens);
  Threads::for_each(tokens, [&](std::int64_t token) {
    if (step.slots[token] >= 0) claims.claim(step.slots[token], 0);
  });
  Threads::for_each(tokens, [&](std::int64_t token) {
    std::int64_t& slot = step.slots[token];
    if (slot >= 0 && claims[slot].count > 1) slot = kSharedSlot;
  });
}

struct Cut : TeamBody<ScheduleArguments, 256> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const AttentionStep& step = call.step;
    mark_shared_slots<Threads>(step);
    Threads::for_each(step.header->sequences, [&](std::int64_t i) {
      start_cohort(step.spec, step.tuning, step, step.schedule, static_cast<std::int32_t>(i));
    });
    const Totals totals = cut_into_tasks<Threads>(step.spec, step, step.schedule, step.policy);
    if (ptx::thread_index() == 0) step.header->totals = totals;
    Threads::for_each(step.workers, [&](std::int64_t i) {
      step.first_tasks[i].rows = 0;
      if (i < totals.tasks)
        step.first_tasks[i].locate(step, turn_of(step, i), static_cast<std::int32_t>(i));
    });
  }

  OCTAVO_DEVICE static const Turn& turn_of(const AttentionStep& step, std::int64_t task) {
    const Turn* turn = step.schedule.turns;
    for (std::int32_t count = step.header->sequences; count > 1; count -= count / 2) {
      if (turn[count / 2].first_task <= task) turn += count / 2;
    }
    return *turn;
  }
};

struct BundleQueries : TeamBody<IndexerScheduleArguments, 256> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const IndexerStep& step = call.step;
    const std::int32_t tokens = step.header->tokens;
    mark_shared_slots<Threads>(step);
    Threads::for_each(tokens, [&](std::int64_t token) {
      step.queries[token] = query_of(step, static_cast<std::int32_t>(token));
    });
    const std::int64_t tasks = Threads::scan(
        tokens, [&](std::int64_t token) { return tasks_of(step, token); },
        [&](std::int64_t token, std::int64_t before) { step.queries[token].first_task = before; });
    if (ptx::thread_index() == 0) step.queries[tokens].first_task = tasks;
  }

  OCTAVO_DEVICE static IndexerStep::Query query_of(const IndexerStep& step, std::int32_t token) {
    IndexerStep::Query query{.keys = {}, .bundle_end = token + 1};
    if (step.owners[token] < 0) return query;
    const Sequence& sequence = step.sequences[step.owners[token]];
    const Visibility visibility = step.visibility(sequence);
    const std::int32_t number = token - sequence.first_token;
    query.keys = visibility.reach(number);
    const std::int32_t queries =
        std::min(round_up(number + 1, step.bundle_tokens), sequence.lengths.query_len);
    query.bundle_end =
        std::min(sequence.first_token + queries, round_up(token + 1, step.wave_tokens));
    query.tail = tail_of(step.spec.variant, visibility, number);
    // Only the ranks say which keys a tree hides.
    query.ranked = step.candidates(query.keys).size() > step.spec.topk ||
                   (!step.by_blocks && sequence.lengths.branches != 0);
    return query;
  }

  // The tiles of the bundle that starts at `token`, if one does, and if any of its lists is ranked.
  OCTAVO_DEVICE static std::int64_t tasks_of(const IndexerStep& step, std::int64_t token) {
    const IndexerStep::Query* const queries = step.queries;
    if (token > 0 && queries[token - 1].bundle_end > token) return 0;
    const std::int32_t end = queries[token].bundle_end;
    bool ranked = false;
    for (std::int64_t member = token; member < end; ++member) ranked |= queries[member].ranked;
    const KeyRange keys{queries[token].keys.begin, queries[end - 1].keys.end};
    if (!ranked || keys.empty()) return 0;
    return ceil_div(keys.end, step.tile_keys) - (keys.begin / step.tile_keys);
  }
};

struct CopyOutSlots : TeamBody<CopySlotsArguments, 1024> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    Threads::for_each(call.out.shape[0], [&](std::int64_t token) {
      const bool stored = token < call.step.header->tokens && call.step.slots[token] >= 0;
      static_cast<std::int64_t*>(call.out.data)[token] = stored ? call.step.slots[token] : -1;
    });
  }
};

}  // namespace

Kernel kernel_for(const TallyArguments&) { return kernel_of<Tally>(); }
Kernel kernel_for(const ReadArguments&) { return kernel_of<Read>(); }
Kernel kernel_for(const ScheduleArguments&) { return kernel_of<Cut>(); }
Kernel kernel_for(const IndexerScheduleArguments&) { return kernel_of<BundleQueries>(); }
Kernel kernel_for(const CopySlotsArguments&) { return kernel_of<CopyOutSlots>(); }

}  // namespace octavo::cuda
