// The argument checks and the steps that several operations share.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ops/step_call.h"

namespace octavo {

/// Checks both counts, and that `heads` is a multiple of `groups`.
void validate_heads(const Check& check, Dim heads, Dim groups);

/// `format` names the cache's format, if `step` comes from that.
void validate_width(const Check& check, Name name, std::int64_t size, std::int64_t step,
                    std::int64_t most, std::string_view format = {});

/// Checks a layer's block size, dtype, format and shard.
void validate_storage(const Check& check, const AttentionLayer& layer);

/// The format of a one-call function's cache: `named` if given, or else inferred from its dtype.
KvFormat format_of_cache(const Check& check, std::optional<KvFormat> named, const View& cache,
                         bool latent);

/// The factor of q . k: `scale`, which must be finite, or by default `channels ** -0.5`.
float score_scale(const Check& check, std::optional<float> scale, std::int64_t channels);

/// Checks an optional array with a float for each query head, such as the sinks.
void validate_per_head(const Check& check, const AttentionLayer& layer, const char* name,
                       const std::optional<View>& values, bool allows_minus_infinity);

/// Checks the outputs of attention or MLA, and attends. The caller has checked `inputs`.
void attend(const StepCall& call, const Attend& operation, std::initializer_list<NamedView> inputs);

/// Checks that each token's slot is inside the caches or negative, and stores the tokens.
void append_to_slots(const Check& check, const Append& operation);

/// These two serve MLA and the indexer, whose caches have one row per token for all heads.
void validate_latent_cache(const Check& check, const AttentionLayer& layer, std::int64_t num_blocks,
                           const NamedView& cache);
void append_latent(const StepCall& call, const AttentionLayer& layer, const NamedView& rows,
                   Name cache_name, const MutableView& cache);

}  // namespace octavo
