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
  /// [seqs, max_ranges, 2]: the first and last position of spans, such as an image's tokens, whose
  /// queries also see the whole span. They lie in order and apart; two equal ends are a filler.
  std::optional<View> ranges = std::nullopt;
  /// [tokens], for draft trees: each token's parent, counted from its sequence's first token, whose
  /// own is -1. Of the step's keys, a token sees only itself and its ancestors. A chain
  /// (-1, 0, 1, ...) is no tree, and changes nothing. A window and ALiBi go by position, not depth.
  std::optional<View> parents = std::nullopt;
};

}  // namespace octavo
