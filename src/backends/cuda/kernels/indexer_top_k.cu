// A block turns the ranks of one list's candidates into the list. A radix select finds the lowest
// rank that is kept, and a scan then gives each kept candidate its place. Both only count, so the
// order in which threads run changes nothing.

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cuda/indexer.h"
#include "backends/cuda/kernels/team.h"

namespace octavo::cuda {
namespace {

// Calls `body(token, list, query)` for this block's lists. A row of padding has no candidates.
template <class Body>
OCTAVO_DEVICE void for_each_list(const Wave& wave, const Body& body) {
  const IndexerStep& step = wave.step;
  const int tokens = is_usable(step.header, step.seal, wave.rows) ? step.header->tokens : 0;
  std::int64_t token = wave.first;
  for (int list = ptx::block_index();; list += ptx::block_count()) {
    token += list / step.lists;
    list %= step.lists;
    if (token >= wave.end) return;
    body(token, list, token < tokens ? step.queries[token] : IndexerStep::Query{});
  }
}

struct ResetRanks : TeamBody<ResetRanksArguments, 128> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const Wave& wave = call.wave;
    for_each_list(wave, [&](std::int64_t token, int list, const IndexerStep::Query& query) {
      if (!query.ranked) return;
      const KeyRange blocks = wave.step.candidates(query.keys);
      for (int block = blocks.begin + ptx::thread_index(); block < blocks.end; block += kThreads)
        ptx::store(wave.ranks(token, list) + block, rank_of(-INFINITY));
    });
  }
};

// The ranks of some candidates, in the aligned batches that a thread reads at once.
struct Contest {
  static constexpr int kBatch = IndexerStep::kRanksAtOnce;

  [[nodiscard]] OCTAVO_DEVICE int batches() const {
    return ceil_div(candidates.end, kBatch) - (candidates.begin / kBatch);
  }
  [[nodiscard]] OCTAVO_DEVICE int first_of(std::int64_t batch) const {
    return ((candidates.begin / kBatch) + static_cast<int>(batch)) * kBatch;
  }

  // What is no candidate gets kNoRank.
  OCTAVO_DEVICE void load(std::int64_t batch, Rank (&to)[kBatch]) const {
    const int first = first_of(batch);
    const auto inside = static_cast<std::uint32_t>(mask_of(candidates, {first, first + kBatch}));
    OCTAVO_UNROLL
    for (int i = 0; i < kBatch; i += 4) {
      const auto words = ptx::load<Words>(ranks + first + i);
      OCTAVO_UNROLL
      for (int j = 0; j < 4; ++j) to[i + j] = (inside >> (i + j) & 1) != 0 ? words.at[j] : kNoRank;
    }
  }

  const Rank* ranks;
  KeyRange candidates;
};

class TopK {
 public:
  using Arguments = TopKArguments;
  static constexpr int kThreads = 512;

 private:
  using Threads = Team<kThreads>;
  // Three digits make a rank.
  static constexpr int kDigitBits = 11;
  static constexpr int kDigits = 1 << kDigitBits;
  static constexpr int kOwnDigits = kDigits / kThreads;

  // The lowest rank that is kept, and how many of those that equal it are.
  struct Threshold {
    Rank rank;
    std::int32_t ties;
  };

  struct Shared {
    std::byte team[Threads::kSharedBytes];
    Threshold found;
    std::int32_t counts[kDigits];
  };

 public:
  static constexpr int kMinBlocks = 2;
  static constexpr int kSharedBytes = sizeof(Shared);

  OCTAVO_DEVICE static void run(const Arguments& call) {
    const IndexerStep& step = call.wave.step;
    for_each_list(call.wave, [&](std::int64_t token, int list, const IndexerStep::Query& query) {
      auto* const out = reinterpret_cast<std::int32_t*>(address(call.out, token, list));
      // The candidates that are kept whatever their scores follow those that win their places.
      KeyRange sure = step.candidates(query.keys);
      int won = 0;
      if (query.ranked) {
        const auto local = static_cast<int>(step.spec.variant.local_blocks);
        const KeyRange others{sure.begin, sure.end - local};
        const int places = std::min(static_cast<int>(step.spec.topk) - local, others.size());
        if (places > 0) won = keep_best({call.wave.ranks(token, list), others}, places, out);
        sure.begin = others.end;
      }
      for (int i = ptx::thread_index(); won + i < call.out.shape[2]; i += kThreads) {
        const int after = i == sure.size() ? query.tail : -1;
        ptx::store(out + won + i, i < sure.size() ? sure.begin + i : after);
      }
    });
  }

 private:
  // From the top digit down.
  OCTAVO_DEVICE static Threshold threshold_of(const Contest& contest, int places) {
    Shared& shared = *reinterpret_cast<Shared*>(ptx::shared_memory());
    Threshold found{.rank = 0, .ties = places};
    Rank known = 0;
    OCTAVO_NO_UNROLL
    for (int bits = 32; bits > 0; bits -= kDigitBits) {
      const int shift = std::max(bits - kDigitBits, 0);
      Threads::for_each(kDigits, [&](std::int64_t digit) { shared.counts[digit] = 0; });
      Threads::for_each(contest.batches(), [&](std::int64_t batch) {
        Rank ranks[Contest::kBatch];
        contest.load(batch, ranks);
        OCTAVO_UNROLL
        for (const Rank rank : ranks) {
          if ((rank & known) == found.rank)
            ptx::atomic_add(shared.counts + ((rank >> shift) % kDigits), 1);
        }
      });
      const int top = kDigits - 1 - (ptx::thread_index() * kOwnDigits);
      int own = 0;
      OCTAVO_UNROLL
      for (int i = 0; i < kOwnDigits; ++i) own += shared.counts[top - i];
      Threads::scan(
          kThreads, [&](std::int64_t) { return own; },
          [&](std::int64_t, int higher) {
            int ties = found.ties - higher;
            if (ties <= 0 || ties > own) return;
            Rank digit = top;
            while (shared.counts[digit] < ties) ties -= shared.counts[digit--];
            shared.found = {.rank = found.rank | (digit << shift), .ties = ties};
          });
      found = shared.found;
      known = ~Rank{0} << shift;
    }
    return found;
  }

  // Writes the best candidates in ascending order, and returns their number. Of equal ranks, the
  // earlier wins. A key that a tree hides wins no place, even if that leaves one empty.
  OCTAVO_DEVICE static int keep_best(const Contest& contest, int places, std::int32_t* out) {
    const Threshold threshold = threshold_of(contest, places);
    const int ties = threshold.rank == kNoRank ? 0 : threshold.ties;
    // One sum counts the higher ranks in its upper half, and the equal ones in its lower half.
    const auto count = [&](Rank rank) {
      return rank > threshold.rank ? std::int64_t{1} << 32 : std::int64_t{rank == threshold.rank};
    };
    const auto kept = [&](std::int64_t sum) {
      return static_cast<int>(sum >> 32) + std::min(static_cast<int>(sum & INT32_MAX), ties);
    };
    Rank ranks[Contest::kBatch] = {};
    return kept(Threads::scan(
        contest.batches(),
        [&](std::int64_t batch) {
          contest.load(batch, ranks);
          std::int64_t sum = 0;
          OCTAVO_UNROLL
          for (const Rank rank : ranks) sum += count(rank);
          return sum;
        },
        [&](std::int64_t batch, std::int64_t sum) {
          OCTAVO_UNROLL
          for (int i = 0; i < Contest::kBatch; ++i) {
            const int place = kept(sum);
            sum += count(ranks[i]);
            if (kept(sum) > place) ptx::store(out + place, contest.first_of(batch) + i);
          }
        }));
  }
};

}  // namespace

Kernel kernel_for(const ResetRanksArguments&) { return kernel_of<ResetRanks>(); }
Kernel kernel_for(const TopKArguments&) { return kernel_of<TopK>(); }

}  // namespace octavo::cuda
