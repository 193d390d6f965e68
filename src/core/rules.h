// The rules that attention and the recurrent layers have in common.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "core/access.h"
#include "core/check.h"
#include "octavo/batch.h"
#include "octavo/limits.h"

namespace octavo {

/// Each of `groups` serves the same number of `heads`.
inline void validate_heads(const Check& check, Dim heads, Dim groups) {
  check.range(heads.name, heads.size, 1, kMaxHeads);
  check.range(groups.name, groups.size, 1, kMaxHeads);
  if (heads.size % groups.size != 0) {
    check.fail(heads.name, " is ", heads.size, ", but must be a multiple of ", groups.name, ", ",
               groups.size);
  }
}

/// The fields that Limits and RecurrentLimits share.
void validate_step_limits(const Check& check, const auto& limits) {
  check.range("max_tokens", limits.max_tokens, 0, kMaxTokens);
  check.range("max_seqs", limits.max_seqs, 0, kMaxSeqs);
  check.range("max_threads", limits.max_threads.value_or(1), 1, kMaxThreads);
}

/// How many of a batch's sequences count.
inline std::int64_t sequences_of(const Batch& batch) {
  return batch.num_seqs.value_or(batch.query_lens.shape[0]);
}

/// Checks that number, and returns it.
inline std::int64_t validate_sequences(const Check& check, const Batch& batch,
                                       std::int64_t max_seqs) {
  const std::int64_t count = sequences_of(batch);
  check.range("num_seqs", count, 0, batch.query_lens.shape[0], "the length of query_lens");
  check.range("the number of sequences", count, 0, kMaxSeqs);
  check.range("the number of sequences", count, 0, max_seqs, "the plan's max_seqs");
  return count;
}

inline void validate_token_count(const Check& check, std::int64_t tokens, std::int64_t max_tokens) {
  check.range("sum(query_lens)", tokens, 0, kMaxTokens);
  check.range("sum(query_lens)", tokens, 0, max_tokens, "the plan's max_tokens");
}

/// An array with an entry for each token must reach to token `end`.
inline void validate_entries(const Check& check, Name name, const View& entries, std::int64_t end) {
  if (entries.shape[0] < end)
    check.fail(name, " has ", entries.shape[0], " entries, but needs one for each live token");
}

inline bool all_on_host(std::initializer_list<NamedView> arrays) {
  return std::all_of(arrays.begin(), arrays.end(),
                     [](const NamedView& array) { return on_host(array.view); });
}

inline void validate_score_scale(const Check& check, std::optional<float> scale) {
  if (scale && !std::isfinite(*scale)) check.fail("scale is ", *scale, ", but must be finite");
}

/// What multiplies the product of a query and a key of this many channels.
inline float score_scale(std::optional<float> scale, std::int64_t channels) {
  return scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(channels))));
}

}  // namespace octavo
