// The rules that specs, batches and arrays must meet, whichever back end runs them.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/visibility.h"
#include "octavo/batch.h"
#include "octavo/limits.h"
#include "octavo/spec.h"

namespace octavo {

void validate_spec(const Check& check, const AttentionSpec& spec);
void validate_limits(const Check& check, const Limits& limits);

/// Checks the shapes of a batch, and returns how many of its sequences count.
std::int64_t validate_batch_shape(const Check& check, const Batch& batch);

/// Checks all of a batch that is not padding.
void validate_batch(const Check& check, const AttentionSpec& spec, const Limits& limits,
                    const Batch& batch);

/// One sequence of a batch that has been validated.
Sequence sequence_at(const Batch& batch, std::int64_t index);

/// Checks the entries of one table row that hold `keys`.
void validate_pages(const Check& check, const AttentionSpec& spec, const Limits& limits,
                    const View& table, std::int64_t row, KeyRange keys);

/// Checks that each slot is in the cache, or negative.
void validate_slots(const Check& check, const View& slots, std::int64_t num_blocks,
                    std::int64_t block_size);

void validate_caches(const Check& check, const AttentionSpec& spec, std::int64_t num_blocks,
                     const View& k_cache, const View& v_cache);

/// Checks new keys and values against the caches that they go to, which overlap none of them.
void validate_append(const Check& check, const AttentionSpec& spec, std::int64_t num_blocks,
                     Dim tokens, const View& k, const View& v, const View& k_cache,
                     const View& v_cache);

}  // namespace octavo
