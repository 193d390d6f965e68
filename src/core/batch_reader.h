// Checks a batch, and reads it into the scheduler's terms.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/layer_spec.h"
#include "core/visibility.h"
#include "octavo/batch.h"
#include "octavo/limits.h"

namespace octavo {

/// Checks the shapes of a batch, and returns how many of its sequences count.
std::int64_t validate_batch_shape(const Check& check, const Batch& batch, std::int64_t max_seqs);

/// Whether all that attention reads of a batch, but for its table, is on the host.
bool lengths_on_host(const Batch& batch);

/// Checks all of a batch that is not padding, as far as the host can read it.
void validate_batch(const Check& check, const LayerSpec& spec, const Limits& limits,
                    const Batch& batch);

/// Checks the entries of one table row that hold `keys`.
void validate_pages(const Check& check, const LayerSpec& spec, const Limits& limits,
                    const View& table, std::int64_t row, KeyRange keys);

/// One live sequence of a batch that has been validated. Fills in one mark for each of its queries.
Sequence read_sequence(const Batch& batch, std::int64_t index, std::int64_t first_token,
                       Mark* marks);

}  // namespace octavo
