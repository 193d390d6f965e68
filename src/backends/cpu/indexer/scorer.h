// Multiplies one token's heads with its keys, on attention's QK kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/lookahead.h"
#include "backends/cpu/panel.h"
#include "base/access.h"
#include "base/scratch.h"
#include "schedule/backend.h"

namespace octavo::cpu {

/// The products of some heads with a tile of keys: `at[key * width + head - first_head]`.
struct HeadScores {
  float* at;
  int first_head;
  int heads;
  int width;
};

class Scorer {
 public:
  /// One thread's memory.
  struct Memory {
    Memory(const IndexerSpec& spec, std::byte* start)
        : carver(start),
          key_stride(padded_stride(spec.head_dim)),
          queries(carver.take<float>(round_up(spec.heads, kMaxPanelRows) * key_stride)),
          scores(carver.take<float>(kScoreFloats)),
          staged_keys(carver.take<float>(kTileKeys * key_stride)) {}

    Carver carver;
    int key_stride;
    float* queries;
    float* scores;
    float* staged_keys;
  };

  Scorer(const SelectKeys& problem, std::int64_t token, std::int32_t table_row, std::byte* memory)
      : spec(problem.step.layer<IndexerSpec>()),
        work_(spec, memory),
        pages_(problem.step.table, table_row, problem.k_cache, problem.k_cache, /*latent=*/true, 1),
        ahead_(pages_, 0, 1,
               ceil_div(heads_, panel_rows_) * channels_ *
                   dtype_size(narrow ? spec.dtype : DType::kFloat32),
               /*in_qk_alone=*/true) {
    for_each_panel([&](const HeadScores& panel, float* packed) {
      std::array<const std::byte*, kMaxPanelRows> queries;
      for (int row = 0; row < panel.heads; ++row)
        queries[row] = address(problem.q, token, panel.first_head + row);
      (narrow ? kernels.narrow.pack : kernels.indexer.pack)(
          {.at = queries.data(), .offset = 0, .count = panel.heads, .channels = channels_},
          panel.width, packed);
    });
  }

  /// For each tile of `keys`, calls `use(tile's keys, HeadScores)` with the heads in order.
  template <class Use>
  void run(KeyRange keys, const Use& use) {
    KeyAddresses* tile = tiles_.data();
    KeyAddresses* next = tile + 1;
    for (pages_.locate(keys, 0, *tile); !tile->keys.empty(); std::swap(tile, next)) {
      pages_.locate({.begin = tile->keys.end, .end = keys.end}, 0, *next);
      ahead_.begin(*tile, *next, 0);
      const Rows rows = stage(
          narrow ? nullptr : kernels.indexer.stage_keys,
          {.at = tile->k.data(), .offset = 0, .count = tile->keys.size(), .channels = channels_},
          work_.staged_keys, work_.key_stride, staged_);
      for_each_panel([&](const HeadScores& panel, const float* packed) {
        (narrow ? kernels.narrow.score : kernels.indexer.score)(packed, panel.width, rows, 1,
                                                                panel.at, ahead_.prefetcher);
        use(tile->keys, panel);
      });
    }
  }

  const IndexerSpec& spec;
  const Kernels& kernels = kernels_for(spec.dtype);
  /// Whether all panels are kNarrowPanelRows wide. Heads that choose alone always take such, so
  /// that their scores do not depend on their number.
  const bool narrow = spec.heads <= kNarrowPanelRows || spec.variant.index_block_size.has_value();

 private:
  template <class Body>
  void for_each_panel(const Body& body) const {
    for (int first = 0; first < heads_; first += panel_rows_) {
      const int heads = std::min(panel_rows_, heads_ - first);
      body(HeadScores{work_.scores, first, heads,
                      narrow ? panel_rows_ : round_up(heads, kernels.lanes)},
           work_.queries + (first * work_.key_stride));
    }
  }

  const int heads_ = static_cast<int>(spec.heads);
  const int channels_ = static_cast<int>(spec.head_dim);
  const int panel_rows_ = narrow ? kNarrowPanelRows : wide_panel_rows(kernels, heads_);
  const Memory work_;
  const Pages pages_;

  Lookahead ahead_;
  std::array<KeyAddresses, 2> tiles_;
  RowList staged_;
};

}  // namespace octavo::cpu
