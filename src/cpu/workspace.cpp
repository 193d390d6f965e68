#include "cpu/workspace.h"

#include "core/arithmetic.h"
#include "cpu/tiling.h"

namespace octavo::cpu {
namespace {

// Whole cache lines, and an odd number of them, so that a column spreads over all sets of L1.
int padded_stride(std::int64_t channels) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  return static_cast<int>((ceil_div(channels, kLineFloats) | 1) * kLineFloats);
}

}  // namespace

template <class T>
T* Workspace::take(std::int64_t count) {
  T* part = base == nullptr ? nullptr : reinterpret_cast<T*>(base + bytes);
  bytes += round_up(count * sizeof(T), kCacheLine);
  return part;
}

Workspace::Workspace(const LayerSpec& spec, std::byte* memory)
    : base(memory),
      key_stride(padded_stride(spec.head_dim)),
      value_stride(padded_stride(spec.v_dim())),
      max_rows(rows_that_fit(spec)),
      panels(take<Panel>(max_rows / kNarrowPanelRows)),
      softmax(take<SoftmaxState>(max_rows / kNarrowPanelRows)),
      queries(take<float>(max_rows * key_stride)),
      sums(take<float>(max_rows * value_stride)),
      totals(take<Normalizer>(max_rows)),
      total_sums(take<float>(max_rows * value_stride)),
      scores(take<float>((kMaxTileKeys + kSpareRows) * kMaxPanelRows)),
      staged_keys(take<float>(kMaxTileKeys * key_stride)),
      staged_values(take<float>(kMaxTileKeys * value_stride)),
      list(take<std::int32_t>(spec.topk)),
      listed_rows(take<const std::byte*>(spec.topk)) {}

}  // namespace octavo::cpu
