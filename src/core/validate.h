// The rules that specs and arrays must meet, whichever back end runs them.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/layer_spec.h"
#include "octavo/limits.h"

namespace octavo {

void validate_spec(const Check& check, const AttentionSpec& spec);
void validate_spec(const Check& check, const MlaSpec& spec);
void validate_spec(const Check& check, const IndexerSpec& spec);
void validate_limits(const Check& check, const Limits& limits);

/// Checks that each of `tokens` has a slot in the caches, or a negative one. The caches have been
/// checked, and the first has the fewest pages.
void validate_slots(const Check& check, const View& slots, std::int64_t tokens,
                    std::initializer_list<NamedView> caches);

void validate_scales(const Check& check, const AttentionSpec& spec, const KvScales& scales);

/// Checks one finite float32 for each query head.
void validate_per_head(const Check& check, const AttentionSpec& spec, Name name, const View& values,
                       bool allows_minus_infinity);

void validate_caches(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                     const View& k_cache, const View& v_cache);

/// Checks new keys and values against the caches that they go to, which overlap none of them.
void validate_append(const Check& check, const LayerSpec& spec, std::int64_t num_blocks, Dim tokens,
                     const View& k, const View& v, const View& k_cache, const View& v_cache,
                     const KvScales& scales);

/// The same two for rows that all heads share.
void validate_latent_cache(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                           const NamedView& cache);
void validate_latent_append(const Check& check, const LayerSpec& spec, std::int64_t num_blocks,
                            Dim tokens, const NamedView& rows, const NamedView& cache);

}  // namespace octavo
