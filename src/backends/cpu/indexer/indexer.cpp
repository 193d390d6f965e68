// The indexer of sparse attention. It ranks each token's candidates, and then takes a top-k.
// A candidate is a key, for all heads together; or with an index_block_size, a block for one head.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>

#include "backends/cpu/indexer/scorer.h"
#include "backends/cpu/indexer/top_k.h"
#include "backends/cpu/operations.h"

namespace octavo::cpu {
namespace {

// Tokens go in waves whose ranks fit in this, so that memory never grows with queries times keys.
constexpr std::int64_t kWaveRanks = std::int64_t{1} << 21;

// A token's keys are cut until each thread has this many tasks, or a task this few keys.
constexpr std::int64_t kTasksPerThread = 16;
constexpr std::int32_t kMinTaskKeys = 1024;

constexpr float kLowestScore = -std::numeric_limits<float>::infinity();

std::int32_t keys_per_candidate(const IndexerSpec& spec) {
  return static_cast<std::int32_t>(spec.variant.index_block_size.value_or(1));
}

std::int64_t lists_per_token(const IndexerSpec& spec) {
  return spec.variant.index_block_size ? spec.heads : 1;
}

// The most that a token has, over all of its lists.
std::int64_t most_candidates(const IndexerSpec& spec, std::int64_t kv_len) {
  return lists_per_token(spec) *
         ceil_div(kv_len / spec.variant.compress_ratio, keys_per_candidate(spec));
}

// One live token, and what it sees.
struct Query {
  Query(const IndexerSpec& spec, const HostStep& step, std::int64_t index, Rank* room)
      : token(index),
        sequence(owner_of(step.live(), &Sequence::first_token, index)),
        visibility(step.visibility(sequence)),
        number(static_cast<std::int32_t>(index - sequence.first_token)),
        keys(visibility.reach(number)),
        ranks(room) {
    const std::int32_t block = keys_per_candidate(spec);
    if (!keys.empty()) candidates = {.begin = keys.begin / block, .end = ceil_div(keys.end, block)};
  }

  [[nodiscard]] Rank* rank(std::int64_t list, std::int32_t candidate) const {
    return ranks + (list * candidates.size()) + (candidate - candidates.begin);
  }

  // Calls `use(key)` for each key of a tile that lies on another branch of a tree.
  template <class Use>
  void for_each_hidden(KeyRange tile, const Use& use) const {
    if (sequence.lengths.branches == 0) return;
    for (KeyMask mask = mask_of(tile, tile) & ~visibility.seen(number, tile); mask != 0;
         mask &= mask - 1)
      use(tile.begin + std::countr_zero(mask));
  }

  std::int64_t token;
  const Sequence& sequence;
  Visibility visibility;
  std::int32_t number;
  KeyRange keys;
  KeyRange candidates;
  Rank* ranks;  // [lists, candidates]
};

void rank_keys(const Query& query, const View& head_weights, Scorer& scorer, KeyRange keys) {
  const auto heads = static_cast<int>(scorer.spec.heads);
  std::array<float, kMaxHeads + kMaxLanes> weights;
  std::fill_n(std::fill_n(weights.begin(), heads, 1.0F), kMaxLanes, 0.0F);
  if (head_weights.rank != 0)
    kernels_for(head_weights.dtype)
        .widen(address(head_weights, query.token), weights.data(), heads);

  std::array<float, kTileKeys> totals{};
  scorer.run(keys, [&](KeyRange tile, const HeadScores& panel) {
    const int count = tile.size();
    // A row of zeros scores NaN against an infinite key, which its weight of 0 would not hide.
    for (int row = panel.heads; row < panel.width; ++row) {
      for (int key = 0; key < count; ++key) panel.at[(key * panel.width) + row] = 0;
    }
    if (scorer.narrow) {
      for (int key = 0; key < count; ++key) {
        for (int row = 0; row < kNarrowPanelRows; ++row)
          totals[key] += weights[row] * std::max(panel.at[(key * kNarrowPanelRows) + row], 0.0F);
      }
    } else {
      scorer.kernels.add_rectified(panel.at, count, panel.width, &weights[panel.first_head],
                                   totals.data());
    }
    if (panel.first_head + panel.heads < heads) return;
    std::transform(totals.begin(), totals.begin() + count, query.rank(0, tile.begin), rank_of);
    totals = {};
  });
}

// The rank of the highest of `count` scores, for each row of a narrow panel.
std::array<Rank, kNarrowPanelRows> highest_ranks(const float* scores, int count) {
  using Floats [[gnu::vector_size(kNarrowPanelRows * sizeof(float))]] = float;
  Floats highest = Floats{} + kLowestScore;
  decltype(highest > 0) has_nan{};
  for (int key = 0; key < count; ++key) {
    Floats score;
    std::memcpy(&score, scores + (key * kNarrowPanelRows), sizeof score);
    highest = score > highest ? score : highest;
    has_nan |= score != score;  // NOLINT(misc-redundant-expression)
  }
  std::array<Rank, kNarrowPanelRows> ranks;
  for (int row = 0; row < kNarrowPanelRows; ++row)
    ranks[row] = rank_of(highest[row]) | static_cast<Rank>(has_nan[row]);
  return ranks;
}

void rank_blocks(const Query& query, Scorer& scorer, KeyRange blocks) {
  const std::int32_t size = keys_per_candidate(scorer.spec);
  const auto keys_of = [&](KeyRange some) { return KeyRange{some.begin * size, some.end * size}; };
  for (int head = 0; head < scorer.spec.heads; ++head)
    std::fill_n(query.rank(head, blocks.begin), blocks.size(), kNoRank);
  scorer.run(keys_of(blocks) & query.keys, [&](KeyRange tile, const HeadScores& panel) {
    const auto scores_of = [&](std::int32_t key) {
      return panel.at + ((key - tile.begin) * panel.width);
    };
    query.for_each_hidden(
        tile, [&](std::int32_t key) { std::fill_n(scores_of(key), panel.width, kLowestScore); });
    for (std::int32_t block = tile.begin / size; block * size < tile.end; ++block) {
      const KeyRange part = keys_of({block, block + 1}) & tile;
      const auto ranks = highest_ranks(scores_of(part.begin), part.size());
      for (int row = 0; row < panel.heads; ++row) {
        Rank& rank = *query.rank(panel.first_head + row, block);
        rank = std::max(rank, ranks[row]);
      }
    }
  });
}

// One of several equal shares of a token's candidates, cut at multiples of `step`.
KeyRange share_of(KeyRange candidates, std::int32_t step, std::int64_t share, std::int64_t shares) {
  const std::int32_t origin = candidates.begin / step * step;
  const std::int64_t steps = ceil_div(candidates.end - origin, step);
  const auto start = [&](std::int64_t i) {
    return origin + static_cast<std::int32_t>(steps * i / shares * step);
  };
  return candidates & KeyRange{.begin = start(share), .end = start(share + 1)};
}

void rank_share(const SelectKeys& problem, const Query& query, KeyRange share, std::byte* memory) {
  const auto& spec = problem.step.layer<IndexerSpec>();
  if (query.candidates.size() <= spec.topk) {  // All are kept, whatever their scores.
    for (std::int64_t list = 0; list < lists_per_token(spec); ++list)
      std::fill_n(query.rank(list, share.begin), share.size(), rank_of(0));
    return;
  }
  Scorer scorer(problem, query.token, query.sequence.index, memory);
  spec.variant.index_block_size ? rank_blocks(query, scorer, share)
                                : rank_keys(query, problem.weights, scorer, share);
}

// Drops the keys on a tree's other branches, and returns how many there are.
std::int32_t hide_branches(const Query& query) {
  const Lengths& lengths = query.sequence.lengths;
  if (lengths.branches == 0) return 0;
  std::int32_t hidden = 0;
  for (std::int32_t first = local_keys(query.visibility.shard, 0, lengths.context()).end;
       first < query.keys.end; first += kTileKeys) {
    query.for_each_hidden(query.keys & KeyRange{.begin = first, .end = first + kTileKeys},
                          [&](std::int32_t key) {
                            *query.rank(0, key) = kNoRank;
                            ++hidden;
                          });
  }
  return hidden;
}

std::span<std::int32_t> list_of(const MutableView& out, std::int64_t token, std::int64_t list) {
  return {reinterpret_cast<std::int32_t*>(address(out, token, list)),
          static_cast<std::size_t>(out.shape[out.rank - 1])};
}

void select(const IndexerSpec& spec, const Query& query, std::int64_t list,
            const MutableView& out) {
  const IndexerVariant& variant = spec.variant;
  const std::span<std::int32_t> entries = list_of(out, query.token, list);
  const auto [first, end] = query.candidates;
  const std::int64_t seen = end - first - (variant.index_block_size ? 0 : hide_branches(query));
  const std::int64_t kept = std::min(seen, spec.topk);
  const auto local = static_cast<std::int32_t>(std::min(kept, variant.local_blocks));
  top_k({query.rank(list, first), query.rank(list, end - local)}, first,
        entries.first(kept - local));
  std::iota(entries.begin() + (kept - local), entries.begin() + kept, end - local);
  std::ranges::fill(entries.subspan(kept), -1);
  if (variant.tail) entries[kept] = tail_of(variant, query.visibility, query.number);
}

}  // namespace

// Ranks wait for their top-k in the shared bytes.
Needs needs_of(const IndexerSpec& layer, const Limits& limits) {
  const std::int64_t per_token = most_candidates(layer, limits.max_kv_len);
  const std::int64_t tokens =
      std::max(limits.max_threads.value_or(1), kWaveRanks / std::max<std::int64_t>(per_token, 1));
  return {.shared_bytes = sizeof(Rank) * std::min(tokens, limits.max_tokens) * per_token,
          .workspace_bytes = Scorer::Memory(layer, nullptr).carver.bytes()};
}

void run(const Context& context, const SelectKeys& problem) {
  const auto& spec = problem.step.layer<IndexerSpec>();
  const HostStep step(problem.step);
  step.check_read_pages(context);
  const Workers workers = step.workers(context);
  std::int64_t longest = 0;
  for (const Sequence& sequence : step.live())
    longest = std::max<std::int64_t>(longest, sequence.lengths.kv_len);
  const std::int64_t lists = lists_per_token(spec);
  const std::int64_t per_token = most_candidates(spec, longest);
  auto* const ranks = reinterpret_cast<Rank*>(step.shared.data());
  const std::int64_t capacity = std::ssize(step.shared) / std::int64_t{sizeof(Rank)};
  const std::int64_t wave = per_token == 0 ? step.tokens() : capacity / per_token;
  // Shares are whole tiles where blocks allow it.
  const std::int32_t share_step = ceil_div(kTileKeys, keys_per_candidate(spec));

  for (std::int64_t first = 0; first < step.tokens(); first += wave) {
    const std::int64_t tokens = std::min(wave, step.tokens() - first);
    const auto query_of = [&](std::int64_t i) {
      return Query(spec, step, first + i, ranks + (i * per_token));
    };
    const std::int64_t shares =
        std::min(ceil_div(workers.count * kTasksPerThread, tokens),
                 ceil_div(longest / spec.variant.compress_ratio, kMinTaskKeys));
    workers.for_each(tokens * shares, [&](std::int64_t index, int worker) {
      const Query query = query_of(index / shares);
      const KeyRange share = share_of(query.candidates, share_step, index % shares, shares);
      if (!share.empty()) rank_share(problem, query, share, step.workspace(worker));
    });
    workers.for_each(tokens * lists, [&](std::int64_t index, int) {
      select(spec, query_of(index / lists), index % lists, problem.out);
    });
  }
  for (std::int64_t token = step.tokens(); token < problem.out.shape[0]; ++token) {
    for (std::int64_t list = 0; list < lists; ++list)
      std::ranges::fill(list_of(problem.out, token, list), -1);
  }
}

}  // namespace octavo::cpu
