#include "core/batch_reader.h"

#include "core/access.h"
#include "core/arithmetic.h"
#include "core/rules.h"

namespace octavo {
namespace {

// Without its tree.
Sequence sequence_at(const Batch& batch, std::int64_t index) {
  return make_sequence(integer_at(batch.query_lens, index), integer_at(batch.kv_lens, index),
                       flag_at(batch.causal, index),
                       batch.q_starts ? integer_at(*batch.q_starts, index) : -1,
                       batch.kv_starts ? integer_at(*batch.kv_starts, index) : 0);
}

// Calls `body(i, first, last)` for each range of a sequence that is no filler.
template <class Body>
void for_each_range(const Batch& batch, std::int64_t index, const Body& body) {
  if (!batch.ranges) return;
  for (std::int64_t i = 0; i < batch.ranges->shape[1]; ++i) {
    const std::int64_t first = integer_at(*batch.ranges, index, i, 0);
    const std::int64_t last = integer_at(*batch.ranges, index, i, 1);
    if (first != last) body(i, first, last);
  }
}

// Returns the keys that the sequence needs.
KeyRange validate_ranges(const Check& check, const LayerSpec& spec, const Batch& batch,
                         std::int64_t index, const Sequence& sequence) {
  KeyRange of_first_query;
  KeyRange of_last_query;
  std::int64_t previous = -1;
  for_each_range(batch, index, [&](std::int64_t i, std::int64_t first, std::int64_t last) {
    if (!may_follow(previous, first, last)) {
      check.fail("ranges[", index, "][", i, "] is (", first, ", ", last,
                 "), but a range must start at ", previous + 1,
                 " or later, after the one before, and end between its start and ", kMaxKvLen - 1);
    }
    previous = last;
    const auto holds = [&](std::int64_t position) { return first <= position && position <= last; };
    if (holds(sequence.context())) of_first_query = inclusive(first, last);
    if (holds(sequence.context() + sequence.query_len - 1)) of_last_query = inclusive(first, last);
  });
  const Visibility visibility{
      .variant = spec.variant, .sequence = sequence, .marks = nullptr, .shard = spec.shard};
  return {.begin = visibility.reach(0, of_first_query).begin,
          .end = visibility.reach(sequence.query_len - 1, of_last_query).end};
}

void validate_tree(const Check& check, const View& parents, std::int64_t index,
                   std::int64_t first_token, const Sequence& sequence) {
  validate_entries(check, "parents", parents, first_token + sequence.query_len);
  bool branches = false;
  for (std::int64_t query = 0; query < sequence.query_len; ++query) {
    const std::int64_t parent = integer_at(parents, first_token + query);
    check.range({"parents", first_token + query}, parent, query == 0 ? -1 : 0, query - 1,
                query == 0 ? "as a sequence's first token is its root"
                           : "an earlier token, counted from the first of its sequence");
    branches = branches || parent != query - 1;
  }
  if (branches && !may_be_tree(sequence)) {
    check.fail("parents makes sequence ", index, " a tree of ", sequence.query_len, " tokens over ",
               sequence.kv_len,
               " keys, but a tree must be causal, have a key for each token, and at most ",
               kMaxTreeNodes, " tokens");
  }
}

}  // namespace

std::int64_t validate_batch_shape(const Check& check, const Batch& batch, std::int64_t max_seqs) {
  if (batch.kv_lens.rank == 0 || batch.block_table.rank == 0)
    check.fail("the batch has no ", batch.kv_lens.rank == 0 ? "kv_lens" : "block_table",
               " array, but attention needs one");
  check.integers("query_lens", batch.query_lens, {{"seqs"}});
  const Dim seqs{"seqs", batch.query_lens.shape[0]};
  check.integers("kv_lens", batch.kv_lens, {seqs});
  check.integers("block_table", batch.block_table, {seqs, {"max_blocks"}});
  check.flags("causal", batch.causal, seqs);
  if (batch.ranges) {
    check.integers("ranges", *batch.ranges, {seqs, {"max_ranges"}, {"ends", 2}});
    check.range("max_ranges", batch.ranges->shape[1], 0, kMaxRanges);
  }
  if (batch.q_starts) check.integers("q_starts", *batch.q_starts, {seqs});
  if (batch.kv_starts) check.integers("kv_starts", *batch.kv_starts, {seqs});
  if (batch.parents) check.integers("parents", *batch.parents, {{"tokens"}});
  return validate_sequences(check, batch, max_seqs);
}

bool lengths_on_host(const Batch& batch) {
  return all_on_host({{"query_lens", batch.query_lens},
                      {"kv_lens", batch.kv_lens},
                      {"causal", batch.causal},
                      {"ranges", batch.ranges},
                      {"parents", batch.parents},
                      {"q_starts", batch.q_starts},
                      {"kv_starts", batch.kv_starts}});
}

void validate_batch(const Check& check, const LayerSpec& spec, const Limits& limits,
                    const Batch& batch) {
  const std::int64_t count = validate_batch_shape(check, batch, limits.max_seqs);
  if (!lengths_on_host(batch)) return;
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t query_len = integer_at(batch.query_lens, i);
    check.range({"query_lens", i}, query_len, 0, kMaxTokens);
    if (query_len == 0) continue;
    const std::int64_t kv_len = integer_at(batch.kv_lens, i);
    check.range({"kv_lens", i}, kv_len, 0, kMaxKvLen);
    check.range({"kv_lens", i}, kv_len, 0, limits.max_kv_len, "the plan's max_kv_len");
    if (ceil_div(spec.shard.local(kv_len), spec.block_size) > batch.block_table.shape[1]) {
      check.fail("kv_lens[", i, "] is ", kv_len, ", but a row of block_table holds only ",
                 batch.block_table.shape[1], " pages of ", spec.block_size, " tokens, for ",
                 spec.shard.local(kv_len), " keys");
    }
    if (batch.q_starts) check.range({"q_starts", i}, integer_at(*batch.q_starts, i), 0, kMaxKvLen);
    if (batch.kv_starts)
      check.range({"kv_starts", i}, integer_at(*batch.kv_starts, i), 0, kMaxKvLen);
    const Sequence sequence = sequence_at(batch, i);
    if (batch.parents) validate_tree(check, *batch.parents, i, tokens, sequence);
    const KeyRange needed = validate_ranges(check, spec, batch, i, sequence);
    // Which pages a list leads to is known only when it comes, with run.
    if (!spec.sparse() && on_host(batch.block_table))
      validate_pages(check, spec, limits, batch.block_table, i, needed);
    tokens += query_len;
  }
  validate_token_count(check, tokens, limits.max_tokens);
}

void validate_pages(const Check& check, const LayerSpec& spec, const Limits& limits,
                    const View& table, std::int64_t row, KeyRange keys) {
  if (keys.empty()) return;
  const std::int64_t last = (keys.end - 1) / spec.block_size;
  for (std::int64_t column = keys.begin / spec.block_size; column <= last; ++column) {
    const std::int64_t page = integer_at(table, row, column);
    if (page < 0 || page >= limits.num_blocks) {
      check.fail("block_table[", row, "][", column, "] is ", page,
                 ", but a page that a query sees must be at least 0 and below num_blocks, ",
                 limits.num_blocks);
    }
  }
}

Sequence read_sequence(const Batch& batch, std::int64_t index, std::int64_t first_token,
                       Mark* marks) {
  Sequence sequence = sequence_at(batch, index);
  for (std::int32_t query = 0; query < sequence.query_len; ++query) {
    const std::int64_t parent =
        batch.parents ? integer_at(*batch.parents, first_token + query) : query - 1;
    marks[query] = {.range = {}, .parent = static_cast<std::int32_t>(parent)};
    if (parent != query - 1) sequence.branches = 1;
  }
  for_each_range(batch, index, [&](std::int64_t /*i*/, std::int64_t first, std::int64_t last) {
    const KeyRange range = inclusive(first, last);
    const KeyRange own = range & KeyRange{.begin = sequence.context(),
                                          .end = sequence.context() + sequence.query_len};
    for (std::int32_t p = own.begin; p < own.end; ++p) marks[p - sequence.context()].range = range;
  });
  return sequence;
}

}  // namespace octavo
