#include "schedule/key_list.h"

#include <bit>
#include <limits>
#include <numeric>
#include <span>
#include <string>

#include "schedule/table_rows.h"

namespace octavo {
namespace {

// Following one entry of a list to its page costs as much as checking this many pages in a row.
constexpr std::int64_t kColumnsPerEntry = 8;

// One sequence's row of a block table.
class TableRow {
 public:
  // The sequence has `keys` keys in the table's cache, and its lists have `entries` in all.
  TableRow(const char* name, const View& table, std::int32_t row, std::int64_t block_size,
           std::int64_t num_blocks, std::int32_t keys, std::int64_t entries)
      : name_(name),
        table_(table),
        row_(row),
        block_size_(block_size),
        num_blocks_(static_cast<std::int32_t>(num_blocks)) {
    const Columns columns = columns_of({0, keys}, block_size);
    all_live_ =
        columns.count <= kColumnsPerEntry * entries && all_below(table, row, columns, num_blocks_);
  }

  void check_pages(const Check& check, const ListPart& part) const {
    for (std::int64_t i = 0; !all_live_ && i < part.width(); ++i) {
      const auto [first, count] = columns_of(part.keys_of(part.entry(i)), block_size_);
      for (std::int64_t column = first; column < first + count; ++column) {
        const std::int64_t page = integer_at(table_, row_, column);
        if (page >= 0 && page < num_blocks_) continue;
        check.fail(name_, "[", row_, "][", column, "] is ", page,
                   ", but a page that the step uses must be at least 0 and below num_blocks, ",
                   num_blocks_);
      }
    }
  }

 private:
  const char* name_;
  const View& table_;
  std::int32_t row_;
  std::int64_t block_size_;
  std::int32_t num_blocks_;
  bool all_live_;
};

// The column of the first entry that is not below the part's bound, or -1.
std::int64_t first_bad_column(const ListPart& part) {
  if (part.entries.rank == 0 || all_below(part.entries, 0, {0, part.width()}, part.bound, true))
    return -1;
  std::int64_t column = 0;
  while (part.entry(column) < part.bound) ++column;
  return column;
}

std::string subscript(std::int64_t index) { return '[' + std::to_string(index) + ']'; }

void check_own_parts(const Check& check, const Listing& listing, const ListArrays& arrays,
                     const Step& step, const View& table, const Sequence& sequence) {
  const Lengths& lengths = sequence.lengths;
  const int lists = arrays.lists_per_token();
  const TableRow row("block_table", table, sequence.index, step.paging.block_size, step.num_blocks,
                     local_keys(step.paging.shard, 0, lengths.kv_len).end,
                     listing.topk * lengths.query_len * lists);
  for (std::int32_t query = 0; query < lengths.query_len; ++query) {
    for (int head = 0; head < lists; ++head) {
      const ListPart part = ListPart::own(listing, arrays, step, sequence, query, head);
      if (const std::int64_t column = first_bad_column(part); column >= 0) {
        const std::string entry = "indices" + subscript(sequence.first_token + query) +
                                  (arrays.indices.rank == 3 ? subscript(head) : "") +
                                  subscript(column);
        const Name kv_len("kv_lens", sequence.index);
        if (listing.block == 0) {
          check.fail(entry, " is ", part.entry(column), ", but must be below ", kv_len, ", ",
                     lengths.kv_len, "; use -1 for no key");
        }
        check.fail(entry, " is ", part.entry(column), ", but must be below ", part.bound, ", as ",
                   kv_len, " is ", lengths.kv_len, " and index_block_size is ", listing.block,
                   "; use -1 for no block");
      }
      row.check_pages(check, part);
    }
  }
}

void check_extra_parts(const Check& check, const Listing& listing, const ListArrays& arrays,
                       const Step& step, const Sequence& sequence) {
  const Lengths& lengths = sequence.lengths;
  const Name kv_len("kv_lens", sequence.index);
  const std::int64_t ratio = listing.compress_ratio;
  const std::int64_t block_size = arrays.extra_cache.shape[1];
  const std::int64_t columns = arrays.extra_table.shape[1];
  const std::int32_t bound = ListPart::extra(listing, arrays, step, sequence, 0).bound;
  if (ratio > 0 && bound < lengths.kv_len / ratio) {
    check.fail(kv_len, " is ", lengths.kv_len, ", which makes ", lengths.kv_len / ratio,
               " compressed keys, but a row of extra_block_table holds only ", columns,
               " pages of ", block_size);
  }
  const TableRow row("extra_block_table", arrays.extra_table, sequence.index, block_size,
                     arrays.extra_cache.shape[0], bound,
                     (listing.extra_topk > 0 ? listing.extra_topk : bound) * lengths.query_len);
  for (std::int32_t query = 0; query < lengths.query_len; ++query) {
    const ListPart part = ListPart::extra(listing, arrays, step, sequence, query);
    if (const std::int64_t column = first_bad_column(part); column >= 0) {
      check.fail("extra_indices[", sequence.first_token + query, "][", column, "] is ",
                 part.entry(column), ", but must be below ", bound, ", the keys that ",
                 ratio > 0 ? "its sequence has compressed" : "a row of extra_block_table holds",
                 "; use -1 for no key");
    }
    row.check_pages(check, part);
  }
}

std::int32_t* copy_listed_keys(const ListPart& part, std::int32_t* keys) {
  const std::int64_t width = part.width();
  if (width == 0) return keys;
  int gaps = 0;
  with_row(part.entries, 0, 0, [&](const auto* at, auto stride) {
    for (std::int64_t i = 0; i < width; ++i) {
      const auto position = at[i * stride];
      keys[i] = position < 0 ? -1 : static_cast<std::int32_t>(position);
      gaps |= int{position < 0};
    }
  });
  const Shard shard = part.shard();
  if (gaps == 0 && shard.world == 1) return keys + width;
  // Without branches, since gaps may lie anywhere.
  for (const std::int32_t position : std::span(keys, width)) {
    *keys = static_cast<std::int32_t>(shard.local(position));
    keys += int{position >= 0} & int{shard.owns(position)};
  }
  return keys;
}

// Returns the end of the keys.
std::int32_t* copy_keys(const ListPart& part, std::int32_t* keys) {
  constexpr std::int32_t kMaskKeys = std::numeric_limits<KeyMask>::digits;
  if (part.lists_keys()) return copy_listed_keys(part, keys);
  for (std::int64_t column = 0; column < part.width(); ++column) {
    const KeyRange range = part.keys_of(part.entry(column));
    for (std::int32_t first = range.begin; first < range.end; first += kMaskKeys) {
      const KeyRange some = range & KeyRange{first, first + kMaskKeys};
      KeyMask seen = part.seen(some);
      if (seen == mask_of(some, some)) {
        std::iota(keys, keys + some.size(), first);
        keys += some.size();
        continue;
      }
      for (; seen != 0; seen &= seen - 1) *keys++ = first + std::countr_zero(seen);
    }
  }
  return keys;
}

}  // namespace

void check_lists(const Check& check, const Listing& listing, const ListArrays& arrays,
                 const Step& step, const View& table) {
  for (const Sequence& sequence : std::span(step.sequences, step.header->sequences)) {
    check_own_parts(check, listing, arrays, step, table, sequence);
    if (listing.has_extra()) check_extra_parts(check, listing, arrays, step, sequence);
  }
}

KeyList read_list(const Listing& listing, const ListArrays& arrays, const Step& step,
                  const Sequence& sequence, std::int32_t query, int kv_head, std::int32_t* room) {
  std::int32_t* const extra =
      copy_keys(ListPart::own(listing, arrays, step, sequence, query, kv_head), room);
  const std::int32_t* const end =
      copy_keys(ListPart::extra(listing, arrays, step, sequence, query), extra);
  return {.keys = room,
          .first_extra = static_cast<std::int32_t>(extra - room),
          .length = static_cast<std::int32_t>(end - room)};
}

}  // namespace octavo
