#include "backends/cpu/attention/workspace.h"

#include <algorithm>

#include "backends/cpu/attention/tiling.h"

namespace octavo::cpu {

Workspace::Workspace(const AttentionLayer& spec, const Limits& limits, std::byte* memory)
    : carver(memory),
      // A query of integers takes a whole vector, and its scale after that.
      key_stride(padded_stride(std::max<std::int64_t>(spec.head_dim, kMaxLanes + 1))),
      value_stride(padded_stride(spec.v_dim())),
      sum_stride(round_up(static_cast<int>(spec.v_dim()), kMaxLanes)),
      max_rows(rows_that_fit(spec)),
      slab_panels(static_cast<int>(
          std::min<std::int64_t>(spec.kv_heads * kMaxSteppingPanels, max_rows / kNarrowPanelRows))),
      depth(FoldTree::most_waiting(most_segments(spec, limits)) + 1),
      panels(carver.take<Panel>(max_rows / kNarrowPanelRows)),
      softmax(carver.take<SoftmaxState>(max_rows / kNarrowPanelRows)),
      queries(carver.take<float>(max_rows * key_stride)),
      sums(carver.take<float>(depth * max_rows * sum_stride)),
      normalizers(carver.take<Normalizer>(depth * max_rows)),
      scores(carver.take<float>(std::max(kScoreFloats, slab_panels * kNarrowScoreFloats))),
      carry(carver.take<float>(slab_panels * kNarrowPanelRows * sum_stride)),
      staged_keys(carver.take<float>(kTileKeys * key_stride)),
      staged_values(carver.take<float>(kTileKeys * value_stride)),
      seen_values(carver.take<float>(kTileKeys * sum_stride)),
      tokens(carver.take<Query>(max_rows)),
      list(carver.take<std::int32_t>(spec.listing.most_keys(limits.max_kv_len))),
      listed_rows(carver.take<ListedRow>(spec.listing.most_keys(limits.max_kv_len))) {}

}  // namespace octavo::cpu
