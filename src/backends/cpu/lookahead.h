// Tells the prefetcher what lies ahead of a task's arithmetic, and how fast to walk it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/pages.h"
#include "backends/cpu/prefetcher.h"
#include "base/arithmetic.h"

namespace octavo::cpu {

class Lookahead {
 public:
  /// The task takes `heads` KV heads from `first_head` on. For each key of one head, the
  /// microkernels that step the prefetcher load `bytes_per_key`.
  Lookahead(const Pages& pages, int first_head, int heads, std::int64_t bytes_per_key,
            bool in_qk_alone)
      : pages_(pages),
        first_head_(first_head),
        heads_(heads),
        key_stride_(ceil_div(pages.k.row * kBytesPerStep, pages.parts * bytes_per_key)),
        value_stride_(ceil_div(pages.v.row * kBytesPerStep, pages.parts * bytes_per_key)) {
    // Until there is something to fetch, it rests here.
    prefetcher.at.key = prefetcher.at.value = reinterpret_cast<std::uintptr_t>(this);
    prefetcher.at.key_end = UINTPTR_MAX;
    prefetcher.route = &route_;
    route_.steps_in_qk_alone = in_qk_alone;
  }
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;
  ~Lookahead() = default;

  /// Nothing runs ahead of a task's first tile, and the kernels would read it in a slow order. So
  /// this fetches at once what the first QK needs.
  void start(const KeyAddresses& tile, int slab_keys) {
    if (tile.keys.empty()) return;
    if (pages_.walk == Walk::kSlabs) {
      fetch_slab(tile.k.data(), std::min(slab_keys, tile.keys.size()), pages_.k, kCacheLine);
    } else {
      const Strides& second = pages_.walk == Walk::kBoth ? pages_.v : pages_.k;
      follow(tile.spans, first_head_ * pages_.k.head, first_head_ * second.head, kCacheLine,
             kCacheLine);
    }
    for (; prefetcher.key_stride != 0; prefetcher.advance()) {
      for (int stream = 0; stream < kStreams; ++stream) prefetcher.fetch(stream);
    }
  }

  /// For a walk in slabs: up to `count` of a tile's keys, from its `first` on, come next.
  void fetch_keys(const KeyAddresses& tile, int first, int count) {
    fetch_slab(tile.k.data() + first, std::min(count, tile.keys.size() - first), pages_.k,
               key_stride_);
  }
  void fetch_values(const KeyAddresses& tile, int first, int count) {
    fetch_slab(tile.v.data() + first, std::min(count, tile.keys.size() - first), pages_.v,
               value_stride_);
  }

  /// For the other walks, before a head's QK. Memory is fetched in address order. Where heads lie
  /// apart, that is one head ahead of the arithmetic; where they lie together, one tile of all
  /// heads ahead.
  void begin(const KeyAddresses& tile, const KeyAddresses& next, int head) {
    if (pages_.heads_together && head > 0) return;
    const bool on_next = pages_.heads_together || head + 1 == heads_;
    next_spans_ = on_next ? &next.spans : &tile.spans;
    next_head_ = first_head_ + (on_next ? 0 : head + 1);
    if (pages_.walk == Walk::kAlternate) {
      const std::int64_t offset = (first_head_ + head) * pages_.v.head;
      follow(tile.value_spans, offset, offset, value_stride_, value_stride_);
    } else {
      follow(*next_spans_, next_head_ * pages_.k.head, next_head_ * pages_.v.head, key_stride_,
             value_stride_);
    }
  }

  /// Before its PV.
  void turn() {
    const std::int64_t offset = next_head_ * pages_.k.head;
    if (pages_.walk == Walk::kAlternate)
      follow(*next_spans_, offset, offset, key_stride_, key_stride_);
  }

  Prefetcher prefetcher{};

 private:
  void fetch_slab(const std::byte* const* rows, int count, const Strides& cache,
                  std::uintptr_t stride) {
    if (count <= 0) return;
    pages_.find_spans(rows, count, cache, slab_);
    follow(slab_, first_head_ * cache.head, first_head_ * cache.head, stride, stride);
  }

  void follow(const KeyAddresses::Spans& spans, std::int64_t key_offset, std::int64_t value_offset,
              std::uintptr_t key_stride, std::uintptr_t value_stride) {
    if (spans.count == 0) return;
    route_ = {.next = spans.at.data(),
              .end = spans.at.data() + spans.count,
              .key_offset = static_cast<std::uintptr_t>(key_offset),
              .value_offset = static_cast<std::uintptr_t>(value_offset),
              .entered = 0,
              .steps_in_qk_alone = route_.steps_in_qk_alone};
    prefetcher.key_stride = key_stride;
    prefetcher.value_stride = value_stride;
    prefetcher.enter_next_span();
  }

  const Pages& pages_;
  int first_head_;
  int heads_;
  std::uintptr_t key_stride_;
  std::uintptr_t value_stride_;
  Route route_{};
  KeyAddresses::Spans slab_;
  const KeyAddresses::Spans* next_spans_ = nullptr;
  std::int64_t next_head_ = 0;
};

}  // namespace octavo::cpu
