// Finds a sequence's keys and values in the paged cache.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels.h"
#include "octavo/tensor.h"
#include "schedule/key_list.h"
#include "schedule/visibility.h"

namespace octavo::cpu {

/// The address of each key of a tile, and room for the spare rows.
using RowList = std::array<const std::byte*, kTileKeys + kSpareRows>;

/// Where the keys of one tile lie, for KV head 0.
struct KeyAddresses {
  KeyRange keys;
  RowList k;
  RowList v;
  /// The same memory for the prefetcher, in address order: K with V, or each alone. A walk in
  /// slabs finds its own.
  struct Spans {
    std::array<Span, kTileKeys / 2> at;
    int count;
  } spans, value_spans;
};

/// Stages rows `stride` floats apart, and lists them there. With no kernel, they stay in place.
inline Rows stage(Stager kernel, const Rows& rows, float* staged, int stride, RowList& list) {
  if (kernel == nullptr) return rows;
  kernel(rows, staged, stride);
  for (int i = 0; i < rows.count + kSpareRows; ++i)
    list[i] = reinterpret_cast<const std::byte*>(staged + (std::min(i, rows.count - 1) * stride));
  return {.at = list.data(), .offset = 0, .count = rows.count, .channels = rows.channels};
}

/// One cache's strides, in bytes.
struct Strides {
  explicit Strides(const View& cache);

  std::int64_t token;
  std::int64_t head;
  std::int64_t row;
};

/// Where a listed key and its value lie, for KV head 0.
struct ListedRow {
  const std::byte* k;
  const std::byte* v;
};

/// Whether a token's heads lie back to back, as in a token-major cache.
bool heads_lie_together(const View& k_cache, const View& v_cache);

/// The order in which a task reads a tile, and so what is fetched ahead of it.
enum class Walk : std::uint8_t {
  /// Head by head. The next keys and values are fetched side by side.
  kBoth,
  /// Head by head. QK fetches the head's values, and PV the next keys, so less waits in L1.
  kAlternate,
  /// In slabs: a few keys, or their values, of all of the task's heads. In a token-major cache that
  /// is address order, where one head's rows of a whole tile would crowd into a few sets of L1.
  kSlabs,
};

/// The pages of one sequence, as a task reads them.
class Pages {
 public:
  /// For a task that takes `heads` KV heads. With a latent, `v_cache` is `k_cache` again, or its
  /// scales if those lie apart.
  Pages(const View& table, std::int32_t table_row, const View& k_cache, const View& v_cache,
        bool latent, int heads, Walk walk = Walk::kBoth);

  /// From now on, key i is the list's key i, for the i in `keys`. Their addresses are kept in
  /// `rows`. The task's first KV head is `first_head`.
  void follow(const KeyList& list, const ListArrays& arrays, KeyRange keys, int first_head,
              ListedRow* rows);

  /// Finds the first tile of `keys`, and reads no other entry of the table. Tiles start at
  /// multiples of their size from `origin`, as segments do.
  void locate(KeyRange keys, std::int32_t origin, KeyAddresses& tile) const;

  /// For the prefetcher: `count` rows of one cache, each with all of the task's heads.
  void find_spans(const std::byte* const* rows, int count, const Strides& cache,
                  KeyAddresses::Spans& spans) const {
    find_spans(rows, rows, count, cache.row * heads_in_span_, spans);
  }

  const Strides k;
  const Strides v;
  /// With heads that lie together, a span covers all of the task's heads.
  const bool heads_together;
  const Walk walk;
  /// Into how many streams the prefetcher cuts a tile of each cache.
  const int parts;

 private:
  void read_table(KeyAddresses& tile) const;
  void read_list(KeyAddresses& tile) const;
  void touch(KeyRange keys) const;
  void find_spans(const std::byte* const* keys, const std::byte* const* values, int count,
                  std::int64_t bytes, KeyAddresses::Spans& spans) const;

  const View& table_;
  const View& k_cache_;
  const View& v_cache_;
  std::span<const ListedRow> listed_;
  int first_head_ = 0;
  std::int32_t table_row_;
  std::int32_t block_size_;
  int heads_in_span_;
};

}  // namespace octavo::cpu
