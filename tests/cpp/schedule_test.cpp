// The fold tree, and the schedules that bind makes of it.

#include "schedule/schedule.h"

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "property.h"
#include "scheduled_step.h"

namespace octavo::test {
namespace {

// The tree by its definition: the brackets of the segments in `keep`, of `size` from `first` on.
std::string brackets(SegmentRange keep, std::int32_t first = 0, std::int32_t size = 128) {
  if (first >= keep.end || first + size <= keep.begin) return "";
  if (size == 1) return std::to_string(first);
  const std::string left = brackets(keep, first, size / 2);
  const std::string right = brackets(keep, first + (size / 2), size / 2);
  return left.empty() || right.empty() ? left + right : "(" + left + " " + right + ")";
}

// Folds the runs' own trees as the merge does.
std::string fold(const std::vector<SegmentRange>& runs) {
  std::vector<std::string> stack{brackets(runs[0])};
  const auto fold_top = [&](std::size_t folds) {
    for (; folds > 0; --folds, stack.pop_back())
      stack.end()[-2] = "(" + stack.end()[-2] + " " + stack.back() + ")";
  };
  FoldTree tree(runs[0].begin);
  for (const SegmentRange run : std::span(runs).subspan(1)) {
    fold_top(tree.folds_before(run.begin));
    EXPECT_LE(stack.size(), FoldTree::most_waiting(run.end));
    stack.push_back(brackets(run));
  }
  fold_top(stack.size() - 1);
  return stack[0];
}

TEST(Schedule, AnyCutIntoRunsFoldsAsTheWholeTreeDoes) {
  Random random{1};
  for (int i = 0; i < 300; ++i) {
    const SegmentRange all{random.number(0, 1) * random.number(0, 40), random.number(41, 128)};
    std::vector<SegmentRange> runs;
    for (std::int32_t begin = all.begin; begin < all.end; begin = runs.back().end) {
      const std::int32_t end = std::min(random.number(begin + 1, 160), all.end);
      const Runs cut{{begin, end}, 1 << random.number(0, 7), begin == all.begin, end == all.end};
      for (std::int32_t run = 0; run < cut.count(); ++run) runs.push_back(cut[run]);
    }
    ASSERT_EQ(fold(runs), brackets(all)) << "case " << i;
  }
}

AttentionLayer draw_layer(Random& random) {
  const std::int64_t block_size = random.pick({48, 256, 256, 1024});
  std::optional<std::int64_t> topk, window;
  if (random.one_in(3)) (random.one_in(2) ? topk : window) = random.magnitude(12);
  if (random.one_in(4)) {
    return MlaSpec{.heads = random.magnitude(7),
                   .block_size = block_size,
                   .dtype = DType::kBFloat16,
                   .topk = topk,
                   .window = window};
  }
  const std::int64_t kv_heads = random.magnitude(5);
  AttentionSpec spec{.q_heads = kv_heads * random.magnitude(4),
                     .kv_heads = kv_heads,
                     .head_dim = random.pick({32, 64, 80, 128, 128, 256, 512}),
                     .block_size = block_size,
                     .dtype = DType::kBFloat16,
                     .kv_format = random.one_in(4) ? KvFormat::kInt8 : KvFormat::kPlain,
                     .topk = topk};
  if (window) spec.variant.window = Window::of(*window);
  return spec;
}

// Decodes, drafts and prefills, of which some continue the prefixes of others.
std::vector<Request> draw_requests(Random& random) {
  std::vector<Request> requests(random.magnitude(6));
  const int query_levels = random.pick({0, 3, 3, 7, 10}), key_levels = random.number(9, 16);
  const bool shares = random.one_in(2);
  for (std::int32_t index = 0; Request& request : requests) {
    if (shares && index > 0) {
      request.parent = random.one_in(2) ? 0 : random.number(0, index - 1);
      const std::int32_t context = requests[request.parent].keys - requests[request.parent].queries;
      request.common = random.one_in(3) ? random.number(0, context) : context;
    }
    request.queries = random.magnitude(query_levels);
    request.keys =
        request.common + request.queries +
        (index++ == 0 ? random.number(0, 1 << key_levels) : random.magnitude(key_levels));
  }
  return requests;
}

// The keys that a query sees, or in a sparse layer the places of its list.
KeyRange keys_of(const AttentionLayer& spec, const Request& request, std::int32_t query) {
  if (spec.sparse()) return {0, static_cast<std::int32_t>(spec.listing.topk)};
  const std::int32_t position = request.keys - request.queries + query;
  const std::int64_t begin = position - spec.variant.window.left.value_or(position);
  return {std::max(static_cast<std::int32_t>(begin), 0), position + 1};
}

// Each row, head and key has a random weight, and this is the sum of their products over a box. So
// but for a chance of about 2 ** -60, boxes add up to another only if they cover it exactly once.
std::uint64_t weight_of(std::int64_t first_row, std::int64_t end_row, std::int64_t first_head,
                        std::int64_t end_head, KeyRange keys) {
  const auto along = [](int axis, std::int64_t begin, std::int64_t end) {
    return Random{axis, end}.bits() - Random{axis, begin}.bits();
  };
  return along(0, first_row, end_row) * along(1, first_head, end_head) *
         along(2, keys.begin, keys.end);
}

void expect_each_pair_once(const ScheduledStep& step, const std::vector<Request>& requests) {
  const AttentionLayer& spec = step.spec;
  std::vector<std::uint64_t> covered(requests.size());
  for (const WorkItem& item : step.items()) {
    const Cohort& cohort = *item.cohort;
    const KeyRange keys = cohort.grid.keys(cohort.runs[item.run]) & cohort.keys;
    ASSERT_TRUE(item.rows > 0 && item.rows <= cohort.tile.rows && !keys.empty() && item.heads > 0 &&
                item.heads <= cohort.tile.max_heads);
    std::int64_t first = item.first_row;
    for (const Member& member :
         std::span(step.schedule().members + cohort.first_member, cohort.members)) {
      const std::int64_t rows = requests[member.sequence].queries * spec.group();
      covered[member.sequence] += weight_of(std::clamp<std::int64_t>(first, 0, rows),
                                            std::clamp<std::int64_t>(first + item.rows, 0, rows),
                                            item.first_head, item.first_head + item.heads, keys);
      first -= rows;
    }
    ASSERT_LE(first + item.rows, 0);
  }
  for (std::size_t i = 0; const Request& request : requests) {
    const KeyRange keys{keys_of(spec, request, 0).begin,
                        keys_of(spec, request, request.queries - 1).end};
    ASSERT_EQ(covered[i++], weight_of(0, request.queries * spec.group(), 0, spec.kv_heads, keys));
  }
}

// A cohort of several reads its first member's pages, and masks nothing.
void expect_only_common_keys_shared(const ScheduledStep& step,
                                    const std::vector<Request>& requests) {
  bool shares = false;
  for (const Cohort& cohort : std::span(step.schedule().cohorts, step.step().header->cohorts)) {
    if (cohort.members == 1) continue;
    shares = true;
    const std::span members(step.schedule().members + cohort.first_member, cohort.members);
    for (const Member& member : members) {
      const Request& request = requests[member.sequence];
      for (const std::int32_t query : {0, request.queries - 1})
        ASSERT_TRUE(keys_of(step.spec, request, query).covers(cohort.keys));
      // Requests that have parted do not meet again, so the last page speaks for all.
      ASSERT_EQ(step.page(member.sequence, cohort.keys.end - 1),
                step.page(members[0].sequence, cohort.keys.end - 1));
    }
  }
  tally("with a shared prefix", shares);
}

void expect_partials_apart(const ScheduledStep& step, const std::vector<Request>& requests) {
  std::int64_t end = 0;
  for (const Member& member : std::span(step.schedule().members, requests.size())) {
    if (!member.split()) continue;
    ASSERT_GE(member.first_partial, end);
    end = member.first_partial +
          (requests[member.sequence].queries * step.spec.q_heads * member.runs);
  }
  ASSERT_LE(end, step.policy.max_partials);
  tally("split", end > 0);
}

// What the step costs if only the visible pairs are computed, by one task for each KV head and each
// `tile_rows` rows that read the same keys.
double plain_work(const ScheduledStep& step, const std::vector<Request>& requests,
                  std::int64_t tile_rows) {
  const AttentionLayer& spec = step.spec;
  double work = 0;
  for (const Request& request : requests) {
    double pairs = 0;
    for (std::int32_t query = 0; query < request.queries; ++query)
      pairs += keys_of(spec, request, query).size();
    const std::int64_t rows = request.queries * spec.group();
    const auto tiles =
        static_cast<float>(spec.sparse() ? request.queries * ceil_div(spec.group(), tile_rows)
                                         : ceil_div(rows, tile_rows));
    work += tiles * step.policy.cost(spec, static_cast<float>(rows) / tiles, 1,
                                     static_cast<float>(pairs / request.queries), /*split=*/false);
  }
  return work * static_cast<double>(spec.kv_heads);
}

// The cost of the longest task that could not be cut further: one segment for a few rows.
double grain(const ScheduledStep& step) {
  float cost = step.policy.least_cost;
  for (const Cohort& cohort : std::span(step.schedule().cohorts, step.step().header->cohorts)) {
    cost = std::max(cost, step.policy.cost(step.spec, static_cast<float>(cohort.tile.row_step), 1,
                                           static_cast<float>(cohort.grid.length), true));
  }
  return cost;
}

// Each request that shares adds a run before the shared keys, where its window starts.
TEST(Schedule, WindowsShareOnlyAsFarAsTheirPartialsFit) {
  const MlaSpec spec{.heads = 32, .block_size = 256, .dtype = DType::kBFloat16, .window = 1500};
  int sharing = 0;
  for (std::size_t count = 20; count <= 200; count += 10) {
    const std::vector<Request> requests(count, {.queries = 1, .keys = 2100, .common = 2048});
    const ScheduledStep step(spec, requests, /*workers=*/1, Device());
    expect_each_pair_once(step, requests);
    expect_partials_apart(step, requests);
    sharing += step.schedule().members[0].split() ? 1 : 0;
  }
  EXPECT_TRUE(sharing > 0 && sharing < 19) << sharing;
}

// The third promise, as far as it needs no clock.
TEST(Property, AnyStepIsComputedOnceAndSpreadOverAllWorkers) {
  std::int64_t steps = 0, late = 0;
  for_each_seed(100, [&](Random& random) {
    const AttentionLayer spec = draw_layer(random);
    const std::vector<Request> requests = draw_requests(random);
    const bool on_gpu = random.one_in(5);
    const int workers = on_gpu ? random.pick({132, 264}) : random.number(1, random.pick({4, 128}));
    const ScheduledStep step(spec, requests, workers, on_gpu ? Device::cuda() : Device());
    expect_each_pair_once(step, requests);
    expect_only_common_keys_shared(step, requests);
    expect_partials_apart(step, requests);

    // Waste and imbalance together: the last worker against an even share of the plain work.
    const int tile_rows = on_gpu ? cuda::head_size(spec).wide_rows() : cpu::rows_that_fit(spec);
    const double slowness =
        (step.finish_time() - (2 * grain(step))) * workers / plain_work(step, requests, tile_rows);
    EXPECT_LT(slowness, 3) << "a cliff";
    tally("within 1.25 times an even share", slowness <= 1.25);
    ++steps;
    late += slowness > 1.25 ? 1 : 0;
  });
  EXPECT_LE(late, 2 + (steps / 50));
}

}  // namespace
}  // namespace octavo::test
