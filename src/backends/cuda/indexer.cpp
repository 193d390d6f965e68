#include "backends/cuda/indexer.h"

#include <algorithm>

#include "backends/cuda/operations.h"
#include "backends/cuda/support.h"

namespace octavo::cuda {
namespace {

// A bundle's queries are read again for each tile, so they should stay in L1.
std::int32_t bundle_tokens_of(const IndexerSpec& spec) {
  constexpr std::int64_t kBundleBytes = 64 << 10;
  constexpr std::int64_t kMostTokens = 16;
  return static_cast<std::int32_t>(
      std::clamp<std::int64_t>(kBundleBytes / (spec.heads * spec.head_dim * 2), 1, kMostTokens));
}

// Two tokens for each worker fill the GPU in the top-k, where a block takes a whole list.
std::int32_t wave_tokens_of(const DeviceStep& step, std::int64_t token_ranks) {
  constexpr std::int64_t kMostRanks = (std::int64_t{256} << 20) / sizeof(Rank);
  const auto most = std::min<std::int64_t>(
      {step.max_tokens, 2 * step.workers, kMostRanks / std::max<std::int64_t>(token_ranks, 1)});
  return static_cast<std::int32_t>(std::max<std::int64_t>(most, 1));
}

}  // namespace

IndexerStep::IndexerStep(const BoundStep& step)
    : DeviceStep(step),
      spec(step.layer<IndexerSpec>()),
      by_blocks(spec.variant.index_block_size.has_value()),
      candidate_keys(spec.variant.index_block_size.value_or(1)),
      lists(by_blocks ? static_cast<std::int32_t>(spec.heads) : 1),
      room(round_up(ceil_div(paging.shard.local(max_kv_len), candidate_keys.value), kRanksAtOnce)),
      tile_keys(indexer_tile_keys(indexer_channels(spec.head_dim))),
      bundle_tokens(bundle_tokens_of(spec)),
      wave_tokens(wave_tokens_of(*this, lists * room)),
      queries(carver.take<Query>(max_tokens + 1)),
      ranks(carver.take<Rank>(room * lists * wave_tokens)) {}

void run(Queue& queue, const SelectKeys& problem) {
  validate_rows(queue.check(), {{"q", problem.q}, {"k_cache", problem.k_cache}});
  const IndexerStep step(problem.step);
  const MutableView out = problem.out.rank == 3 ? problem.out : with_head_axis(problem.out);
  const std::int64_t rows = out.shape[0];
  // The launches depend on the arrays' shapes alone. The last wave also takes the rows that no step
  // of the plan can have, and without rows there is one wave, which reports a step that has tokens.
  Wave wave{step, rows, 0, 0};
  do {
    wave.first = wave.end;
    wave.end += step.wave_tokens;
    if (wave.end >= std::min<std::int64_t>(rows, step.max_tokens)) wave.end = rows;
    const std::int64_t lists =
        std::min((wave.end - wave.first) * step.lists, std::int64_t{4} * step.workers);
    if (step.by_blocks) queue.launch(lists, ResetRanksArguments{wave});
    queue.launch(step.workers, ScoreArguments{wave, problem.q, problem.weights, problem.k_cache,
                                              Divisor(step.spec.block_size)});
    queue.launch(lists, TopKArguments{wave, out});
  } while (wave.end < rows);
}

}  // namespace octavo::cuda
