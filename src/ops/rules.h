// The argument checks and the steps that several operations share.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/access.h"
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

// These serve MLA and the indexer, whose caches have one row per token for all heads.

/// A cache as back ends take it, with a head axis. `scales` is `rows` unless they lie apart.
template <class Void>
struct LatentCache {
  LatentCache(const AttentionLayer& layer, const BasicView<Void>& cache)
      : rows(with_head_axis(cache)), scales(rows) {
    const std::int64_t scale_bytes = layer.format().scale_bytes;
    if (scale_bytes == 0) return;
    const std::int64_t data_bytes = cache.shape[2] - scale_bytes;
    rows.shape[3] = rows.strides[2] = rows.strides[1] = data_bytes;
    scales.shape[3] = scales.strides[2] = scales.strides[1] = scale_bytes;
    if (cache.shape[0] > 0) scales.data = address(rows, 0, cache.shape[1]);
  }

  BasicView<Void> rows;
  BasicView<Void> scales;
};

/// Checks that a page is one piece of memory, if the format needs that.
void validate_whole_pages(const Check& check, const AttentionLayer& layer, const NamedView& cache);
void validate_latent_cache(const Check& check, const AttentionLayer& layer, std::int64_t num_blocks,
                           const NamedView& cache);
void append_latent(const StepCall& call, const AttentionLayer& layer, const NamedView& rows,
                   Name cache_name, const MutableView& cache);

/// Calls `use` with the Append::parts that store `rows` in such a cache.
void with_latent_parts(const AttentionLayer& layer, const View& rows, const MutableView& cache,
                       const auto& use) {
  using Parts = std::initializer_list<Append::Part>;
  const LatentCache views(layer, cache);
  const Append::Part data{with_head_axis(rows), views.rows};
  layer.format().scale_bytes == 0 ? use(Parts{data}) : use(Parts{data, {data.rows, views.scales}});
}

}  // namespace octavo
