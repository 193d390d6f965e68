// The lists of sparse attention. A token attends along its list as if that were the sequence.
//
// A list has two parts: keys of the layer's own cache, and then keys of an extra cache. Both back
// ends read each part through ListPart, so they cannot disagree.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/access.h"
#include "base/arithmetic.h"
#include "base/check.h"
#include "schedule/step.h"

namespace octavo {

/// The arrays of one call from which lists are made. One that is absent has rank 0.
struct ListArrays {
  View indices = {};        ///< [tokens, entries] or [tokens, kv_heads, entries]
  View extra_indices = {};  ///< [tokens, entries]
  View extra_table = {};
  View extra_cache = {};   ///< [blocks, block_size, 1, row_size]
  View extra_scales = {};  ///< As Attend::v_cache.

  /// How many lists a token has: one for each KV head, or one for all.
  [[nodiscard]] OCTAVO_PORTABLE int lists_per_token() const {
    return indices.rank == 3 ? static_cast<int>(indices.shape[1]) : 1;
  }
};

/// The keys that one list takes from one cache, numbered as they lie there.
class ListPart {
 public:
  /// From the layer's own cache: listed positions, listed blocks, or the window.
  OCTAVO_PORTABLE static ListPart own(const Listing& listing, const ListArrays& arrays,
                                      const Step& step, const Sequence& sequence,
                                      std::int32_t query, int kv_head) {
    ListPart part(step, step.paging.shard, sequence, query, arrays.indices, kv_head);
    part.block_ = static_cast<std::int32_t>(listing.block);
    part.bound = ceil_div(sequence.lengths.kv_len, std::max(part.block_, 1));
    if (listing.block > 0) part.reach_ = part.rules_.reach(query);
    if (listing.window > 0) part.reach_ = part.reach_back(listing.window - 1);
    return part;
  }

  /// From the extra cache: listed keys, or all compressed keys up to the query. Or none.
  OCTAVO_PORTABLE static ListPart extra(const Listing& listing, const ListArrays& arrays,
                                        const Step& step, const Sequence& sequence,
                                        std::int32_t query) {
    const std::int64_t ratio = listing.compress_ratio;
    const bool takes_all = ratio > 0 && listing.extra_topk == 0;
    ListPart part(step, takes_all ? last_of_each(ratio) : Shard{}, sequence, query,
                  arrays.extra_indices, 0);
    const std::int64_t in_table =
        std::min(arrays.extra_table.shape[1], +kMaxKvLen) * arrays.extra_cache.shape[1];
    part.bound = static_cast<std::int32_t>(
        std::min(in_table, ratio > 0 ? sequence.lengths.kv_len / ratio : +kMaxKvLen));
    if (takes_all) part.reach_ = part.reach_back(kMaxKvLen);
    return part;
  }

  /// Whether an entry is one key, to which no mask rule applies.
  [[nodiscard]] OCTAVO_PORTABLE bool lists_keys() const { return entries.rank != 0 && block_ == 0; }
  [[nodiscard]] OCTAVO_PORTABLE const Shard& shard() const { return rules_.shard; }

  /// Without indices, a part has one entry, which stands for all of its keys.
  [[nodiscard]] OCTAVO_PORTABLE std::int64_t width() const {
    return entries.rank != 0 ? entries.shape[1] : 1;
  }
  [[nodiscard]] OCTAVO_PORTABLE std::int64_t entry(std::int64_t column) const {
    return entries.rank != 0 ? integer_at(entries, 0, column) : -1;
  }
  [[nodiscard]] OCTAVO_PORTABLE std::int32_t most_keys_per_entry() const {
    return std::max(entries.rank != 0 ? block_ : reach_.size(), 1);
  }

  /// The keys of an entry that is below `bound`. A tree may still hide some: see seen().
  [[nodiscard]] OCTAVO_PORTABLE KeyRange keys_of(std::int64_t entry) const {
    if (entries.rank == 0) return reach_;
    if (entry < 0) return {};
    if (block_ == 0) return local_keys(shard(), entry, entry + 1);
    return local_keys(shard(), entry * block_, (entry + 1) * block_) & reach_;
  }

  /// Which of up to 64 keys of an entry the query sees.
  [[nodiscard]] OCTAVO_PORTABLE KeyMask seen(KeyRange keys) const {
    const KeyMask all = mask_of(keys, keys);
    return lists_keys() || rules_.lengths.branches == 0 ? all
                                                        : all & rules_.on_branch(query_, keys);
  }

  View entries;            ///< [1, width], or of rank 0 if the part has no indices.
  std::int32_t bound = 0;  ///< An entry must be below it.

 private:
  OCTAVO_PORTABLE ListPart(const Step& step, const Shard& shard, const Sequence& sequence,
                           std::int32_t query, const View& indices, int kv_head)
      : entries(indices),
        rules_{step.paging.variant, sequence.lengths, step.marks + sequence.first_token, shard},
        query_(query) {
    if (indices.rank == 0) return;
    const bool per_head = indices.rank == 3;
    entries.rank = 2;
    entries.shape[1] = per_head ? indices.shape[2] : indices.shape[1];
    entries.strides[1] = per_head ? indices.strides[2] : indices.strides[1];
    if (entries.shape[1] > 0)
      entries.data = address(indices, sequence.first_token + query, per_head ? kv_head : 0);
  }

  // The keys of the query's own position and of up to `left` positions before it.
  [[nodiscard]] OCTAVO_PORTABLE KeyRange reach_back(std::int64_t left) const {
    const std::int64_t position = rules_.lengths.context() + query_;
    return rules_.reach(query_, {}) & local_keys(shard(),
                                                 std::max<std::int64_t>(position - left, 0),
                                                 std::max<std::int64_t>(position + 1, 0));
  }

  Visibility rules_;  // Those of dense attention.
  std::int32_t query_;
  std::int32_t block_ = 0;
  KeyRange reach_;
};

// For a step that the host can read.

/// Checks the live tokens' lists, and the table entries that they lead to.
void check_lists(const Check& check, const Listing& listing, const ListArrays& arrays,
                 const Step& step, const View& table);

/// A whole list. Padding leaves no gap in it, and so cannot change the bits.
struct KeyList {
  const std::int32_t* keys = nullptr;
  std::int32_t first_extra = 0;  ///< The keys from this one on lie in the extra cache.
  std::int32_t length = 0;
};

/// Writes the keys of a list that has been checked to `room`.
KeyList read_list(const Listing& listing, const ListArrays& arrays, const Step& step,
                  const Sequence& sequence, std::int32_t query, int kv_head, std::int32_t* room);

}  // namespace octavo
