// What changes from one step to the next.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "octavo/tensor.h"

namespace octavo {

/// The sequences of one step. Lengths and page ids are int32 or int64.
///
/// A sequence whose query_len is 0, or that stands past num_seqs, is padding: its kv_len and its
/// row of the table may hold anything. So may every table entry that no query can see.
struct Batch {
  /// [seqs]: each sequence's tokens in this step. They lie back to back in q, k and v.
  View query_lens;
  /// [seqs]: keys, this step's included. Query i stands at position `kv_len - query_len + i`.
  View kv_lens;
  /// [seqs, max_blocks]: position p of a sequence lies in page `block_table[seq][p / block_size]`.
  View block_table;
  /// How many of the sequences count; by default, all.
  std::optional<std::int64_t> num_seqs = std::nullopt;
  /// Whether a query sees only the keys up to its own position: one flag, or [seqs] of them.
  std::variant<bool, View> causal = true;
};

}  // namespace octavo
