#include "core/key_list.h"

#include <algorithm>
#include <array>

#include "core/access.h"
#include "core/arithmetic.h"
#include "core/batch_reader.h"

namespace octavo {
namespace {

// Calls `body(entry)` for each entry of one row of an int32 or int64 array.
template <class Body>
void for_each_in_row(const View& view, std::int64_t row, std::int64_t count, const Body& body) {
  const auto walk = [&, stride = view.strides[1]](const auto* at) {
    for (std::int64_t i = 0; i < count; ++i) body(std::int64_t{at[i * stride]});
  };
  const void* first = address(view, row);
  view.dtype == DType::kInt32 ? walk(static_cast<const std::int32_t*>(first))
                              : walk(static_cast<const std::int64_t*>(first));
}

void validate_positions(const Check& check, const Request& request, const View& indices,
                        std::int64_t token) {
  std::int64_t column = 0;
  for_each_in_row(indices, token, indices.shape[1], [&](std::int64_t position) {
    if (position >= request.sequence.kv_len) {
      check.fail("indices[", token, "][", std::int64_t{column}, "] is ", std::int64_t{position},
                 ", but must be below kv_lens[", request.table_row, "], ", request.sequence.kv_len,
                 "; use -1 for no key");
    }
    ++column;
  });
}

}  // namespace

void validate_lists(const Check& check, const LayerSpec& spec, const Limits& limits,
                    std::span<const Request> requests, const View& table, const View& indices) {
  const auto block_size = static_cast<std::int32_t>(spec.block_size);
  const auto is_live = [&](std::int64_t page) { return page >= 0 && page < limits.num_blocks; };
  for (const Request& request : requests) {
    // The whole row of the table is the quicker check, unless it is much longer than the lists.
    const std::int64_t columns = ceil_div(spec.shard.local(request.sequence.kv_len), block_size);
    const std::int64_t entries = request.sequence.query_len * indices.shape[1];
    bool all_live = columns <= 2 * entries;
    for_each_in_row(table, request.table_row, all_live ? columns : 0,
                    [&](std::int64_t page) { all_live &= is_live(page); });

    for (std::int32_t query = 0; query < request.sequence.query_len; ++query) {
      validate_positions(check, request, indices, request.first_token + query);
      if (all_live) continue;
      std::array<std::int32_t, kMaxTopk> keys;
      const std::int32_t count =
          read_list(spec.shard, indices, request.first_token + query, keys.data());
      for (const std::int32_t key : std::span(keys).first(count)) {
        if (!is_live(integer_at(table, request.table_row, key / block_size)))
          validate_pages(check, spec, limits, table, request.table_row, {key, key + 1});
      }
    }
  }
}

std::int32_t read_list(const Shard& shard, const View& indices, std::int64_t token,
                       std::int32_t* keys) {
  std::int32_t count = 0;
  for_each_in_row(indices, token, indices.shape[1], [&](std::int64_t position) {
    if (position >= 0 && shard.owns(position))
      keys[count++] = static_cast<std::int32_t>(shard.local(position));
  });
  return count;
}

}  // namespace octavo
