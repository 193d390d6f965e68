// The operations on a paged cache.

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/arithmetic.h"
#include "c_api.h"
#include "formats/fp8_ds_v4_mla.h"
#include "octavo/octavo.h"
#include "operations.h"
#include "schedule/layer.h"

namespace octavo::fuzz {
namespace {

// With pages this long, a table of few columns reaches the last position that there is.
constexpr std::int64_t kLongBlock = 1 << 24;
constexpr std::int64_t kMaxColumns = 2048;
constexpr double kMaxProducts = 3e6;

std::int64_t draw_block_size(Source& source) {
  return source.size({16, 16, 1, 2, 7, 64, kLongBlock});
}

Shard draw_shard(Source& source, std::int64_t block_size) {
  if (!source.one_in(4)) return {};
  const std::int64_t world = source.number(1, 3);
  return {source.twist(source.number(0, world - 1)), source.twist(world),
          source.size({1, block_size})};
}

Variant draw_variant(Source& source) {
  const auto bound = [&] { return source.size({1, 4, 16, 100, 1030}); };
  Variant variant{.clamp_ranges = source.one_in(2),
                  .softcap = source.maybe([&] { return source.twist(2.0F); })};
  if (source.one_in(6)) {
    variant.chunk = bound();
    variant.chunk_lookback = source.size({0, 1});
  } else {
    variant.window = {source.maybe(bound), source.maybe(bound)};
  }
  return variant;
}

AttentionSpec draw_attention(Source& source) {
  const auto format = source.pick<KvFormat>({KvFormat::kPlain, KvFormat::kPlain, KvFormat::kPlain,
                                             KvFormat::kFp8E4M3, KvFormat::kNvfp4, KvFormat::kInt8,
                                             KvFormat::kK8V4});
  const auto dim = [&] {
    const std::int64_t step = detail::format_of(format).channel_step;
    return source.twist(source.one_in(32) ? kMaxHeadDim : step * source.pick({1, 1, 2, 3, 9}));
  };
  const std::int64_t kv_heads = source.number(1, 3), block_size = draw_block_size(source);
  AttentionSpec spec{.q_heads = source.twist(kv_heads * source.pick({1, 1, 2, 5, 25})),
                     .kv_heads = source.twist(kv_heads),
                     .head_dim = dim(),
                     .v_head_dim = source.maybe(dim),
                     .block_size = block_size,
                     .dtype = source.dtype(),
                     .kv_format = source.twist(format),
                     .variant = draw_variant(source),
                     .shard = draw_shard(source, block_size),
                     .topk = source.maybe([&] { return source.size({1, 5, 70, 600}); })};
  if (spec.topk) {
    spec.variant = {.softcap = spec.variant.softcap};
    if (source.one_in(2)) spec.index_block_size = source.size({1, 4, 24, 128});
  }
  return spec;
}

MlaSpec draw_mla(Source& source) {
  const std::int64_t head_dim = source.one_in(32) ? kMaxMlaDim : source.pick({2, 6, 22, 40, 138});
  const std::int64_t block_size = draw_block_size(source);
  MlaSpec spec{
      .heads = source.size({1, 3, 12, 50}),
      .head_dim = source.twist(head_dim),
      .v_dim = source.twist(head_dim + 1 - source.number(1, head_dim)),
      .block_size = block_size,
      .dtype = source.dtype(),
      .kv_format = source.twist(source.pick<KvFormat>({KvFormat::kPlain, KvFormat::kFp8DsMla})),
      .topk = source.maybe([&] { return source.size({1, 5, 70, 1100}); })};
  if (source.one_in(6)) {
    spec.kv_format = source.pick<KvFormat>({KvFormat::kFp8DsV4Mla, KvFormat::kFp8DsV41Mla});
    spec.head_dim = spec.v_dim = source.twist(formats::V4Layout::kChannels);
  }
  if (!spec.topk && source.one_in(2)) spec.window = source.size({1, 20, 600});
  if ((spec.topk || spec.window) && source.one_in(2)) {
    if (source.one_in(2)) spec.extra_topk = source.size({1, 5, 600});
    if (!spec.extra_topk || source.one_in(2)) spec.compress_ratio = source.size({2, 4, 128});
  } else {
    spec.shard = draw_shard(source, block_size);
  }
  return spec;
}

KvScales draw_scales(Source& source, const AttentionSpec& spec) {
  const float value = spec.kv_format == KvFormat::kPlain ? 1 : 0.5;
  const auto scale = [&]() -> Scale {
    if (source.one_in(3)) return source.floats(value, spec.kv_heads);
    return source.twist(value);
  };
  return {scale(), scale()};
}

// Throws for a bad spec, from which no sizes could be derived.
template <class Plan, class Spec>
AttentionLayer checked(const Spec& spec) {
  return Plan(spec, {}).spec();
}

struct Step : Queries {
  Step(Source& from, const AttentionLayer& layer, bool to_share = false)
      : Queries(from, to_share), source(from), spec(layer), shares(to_share) {
    draw_keys();
    draw_table();
    batch.causal = flags(source);
    batch.q_starts = source.maybe([&] {
      return per_seq(source, [&](auto seq) { return position(seq, source.number(-40, 40)); });
    });
    batch.parents = source.maybe([&] { return draw_trees(); });
    batch.ranges = source.maybe([&] { return draw_ranges(); });
    for (std::int64_t* limit :
         {&limits.num_blocks, &limits.max_tokens, &limits.max_seqs, &limits.max_kv_len})
      *limit = source.twist(*limit);
    limits.max_threads = source.size({1, 1, 2, 3});
  }

  // This far from a sequence's first query.
  [[nodiscard]] std::int64_t position(std::int64_t seq, std::int64_t offset) const {
    return std::clamp<std::int64_t>(kv_lens[seq] - lens[seq] + offset, 0, kMaxKvLen - 1);
  }

  void draw_keys() {
    const bool is_far = spec.block_size >= kLongBlock && source.one_in(2);
    Integers starts;
    for (const std::int64_t len : lens) {
      const std::int64_t context = shares ? source.pick({512, 600, 1100, 1600, 2100})
                                          : source.pick({0, 0, 1, 15, 16, 70, 1100, -2});
      const std::int64_t seen = std::max<std::int64_t>(len + context, 0);
      kv_lens.push_back(is_far ? kMaxKvLen - source.number(0, 2) : seen);
      starts.push_back(kv_lens.back() - (source.one_in(2) ? seen : source.number(0, seen)));
      limits.max_kv_len = std::max(limits.max_kv_len, kv_lens.back());
    }
    batch.kv_lens = source.integers(kv_lens);
    if (is_far || source.one_in(4)) batch.kv_starts = source.integers(starts);
  }

  void draw_table() {
    const auto pages = [&](std::int64_t keys) {
      return ceil_div(spec.shard.local(keys), spec.block_size);
    };
    const std::int64_t columns =
        std::min(pages(limits.max_kv_len) + source.number(0, 1), kMaxColumns);
    Integers ids;
    for (const std::int64_t kv_len : kv_lens) {
      // A row starts with the pages of the row before it, where that has any.
      const std::int64_t common =
          shares && !ids.empty() ? pages(source.pick({520, 1100, 2200})) : 0;
      for (std::int64_t column = 0; column < columns; ++column) {
        const std::int64_t above = column < common ? ids[ids.size() - columns] : -1;
        ids.push_back(above >= 0 ? above : column < pages(kv_len) ? limits.num_blocks++ : -1);
      }
    }
    batch.block_table = table = source.integers(ids, {std::ssize(lens), columns});
  }

  MutableView draw_trees() {
    const std::int64_t jump = source.pick({1, 2, 70});
    return source.integers(per_token([&](auto, std::int64_t query) {
      return query == 0 ? -1 : std::max<std::int64_t>(query - source.number(1, jump), 0);
    }));
  }

  MutableView draw_ranges() {
    const std::int64_t count = source.number(0, 3);
    Integers ends;
    for (std::int64_t seq = 0; seq < std::ssize(lens); ++seq) {
      std::int64_t at = position(seq, -source.number(0, 20));
      for (std::int64_t i = 0; i < 2 * count; ++i)
        ends.push_back(std::min(at += source.number(1 - (i % 2), 12), kMaxKvLen - 1));
    }
    return source.integers(ends, {std::ssize(lens), count, 2});
  }

  // At most how many products the step takes, as its lengths now stand.
  [[nodiscard]] double products(bool from_kv_starts) const {
    double pairs = 0;
    for (std::int64_t i = 0; i < std::min(batch.num_seqs.value_or(kMaxSeqs), kMaxSeqs); ++i) {
      const std::int64_t len = entry(batch.query_lens, i), end = entry(batch.kv_lens, i);
      if (len <= 0 || len > kMaxTokens || end < 0 || end > kMaxKvLen) continue;
      const std::int64_t start = from_kv_starts && batch.kv_starts ? entry(*batch.kv_starts, i) : 0;
      pairs += len * (1 + (spec.sparse() ? spec.listing.most_keys(end)
                                         : end - std::clamp<std::int64_t>(start, 0, end)));
    }
    return pairs * static_cast<double>(spec.q_heads * spec.head_dim);
  }

  // Lists for up to `topk` entries, each of which stands for `span` positions. A list's last entry
  // is its sequence's last, which with `rounds_up` need not be whole. Without `heads`, a token has
  // one list.
  MutableView lists(std::int64_t topk, std::int64_t span, bool rounds_up,
                    std::optional<std::int64_t> heads = std::nullopt) {
    const std::int64_t width = topk - source.pick({0, 0, 1});
    std::int64_t n = 0;
    const auto entry_of = [&, stride = source.number(1, 99)](auto seq, auto) {
      const std::int64_t end = (kv_lens[seq] + (rounds_up ? span - 1 : 0)) / span;
      return end - 1 - (n++ * stride % (end + 2));
    };
    const Integers entries = per_token(entry_of, width * heads.value_or(1));
    return heads ? source.integers(entries, {rows, *heads, width})
                 : source.integers(entries, {rows, width});
  }

  // The extra cache has a key for each group of `ratio` positions.
  ExtraKeys extra_keys(std::int64_t ratio, std::optional<std::int64_t> topk) {
    const std::int64_t block_size = std::clamp<std::int64_t>(draw_block_size(source), 1, kMaxKvLen);
    const std::int64_t seqs = std::ssize(lens);
    const std::int64_t columns = std::clamp<std::int64_t>(
        ceil_div(std::min(limits.max_kv_len, kMaxKvLen) / ratio, block_size), 0, kMaxColumns);
    Integers ids(seqs * columns);
    std::iota(ids.begin(), ids.end(), 0);
    ExtraKeys extra{
        .kv_cache = source.array(spec.cache_dtype(), {seqs * columns, block_size, spec.k_size()}),
        .block_table = source.integers(ids, {seqs, columns})};
    if (topk) extra.indices = lists(*topk, ratio, /*rounds_up=*/false);
    return extra;
  }

  // Takes the step through C, the one-call function or a plan, unless it would take long.
  template <class Plan, class Spec, class Planned, class Once, class InC>
  bool run(const Spec& own, const Planned& planned, const Once& once, const InC& from_c) {
    if (in_c) {
      CStep step(source, own, limits, batch);
      source.tamper(table);
      if (products(true) > kMaxProducts) return false;
      from_c(step);
    } else if (!shares && source.one_in(4)) {
      // The one call sizes its scratch by kv_lens alone.
      if (products(false) > kMaxProducts) return false;
      once();
    } else {
      const Plan plan(own, limits);
      const std::span<std::byte> scratch = source.scratch(plan.scratch_bytes());
      const auto binding = plan.bind(scratch, batch);
      source.tamper(scratch);
      source.tamper(table);
      if (products(true) > kMaxProducts) return false;
      planned(binding);
    }
    return products(true) > 0;
  }

  // A step that cannot be appended, such as one with more queries than keys, may still run.
  template <class Binding, class... Arguments>
  static void try_append(const Binding& binding, const Arguments&... arguments) {
    try {
      binding.append(arguments...);
    } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  MutableView cache(std::int64_t size) {
    if (spec.latent)
      return source.array(spec.cache_dtype(), {limits.num_blocks, spec.block_size, size});
    return source.array(spec.cache_dtype(),
                        {limits.num_blocks, spec.block_size, spec.kv_heads, size});
  }
  // The step's own keys or values.
  MutableView own(std::int64_t dim) {
    return spec.latent ? source.array(spec.dtype, {rows, dim})
                       : source.array(spec.dtype, {rows, spec.kv_heads, dim});
  }
  MutableView q() { return source.array(spec.dtype, {rows, spec.q_heads, spec.head_dim}); }
  MutableView out() {
    return source.array(source.pick<DType>({spec.dtype, DType::kFloat32}),
                        {rows, spec.q_heads, spec.v_dim()});
  }
  std::optional<MutableView> lse() {
    return source.maybe([&] { return source.array(DType::kFloat32, {rows, spec.q_heads}); });
  }

  Source& source;
  AttentionLayer spec;
  bool shares;
  Integers kv_lens;
  MutableView table;
  Limits limits{.max_tokens = tokens, .max_seqs = std::ssize(lens)};
};

bool attend(Source& source, const AttentionSpec& spec, bool to_share) {
  Step step(source, checked<Plan>(spec), to_share);
  bool has_shared = false;
  const MutableView k_cache = step.cache(step.spec.k_size()),
                    v_cache = step.cache(step.spec.v_size());
  const MutableView q = step.q(), out = step.out();
  const auto per_head = [&] { return source.floats(0.5F, spec.q_heads); };
  RunOptions options{.scale = source.maybe([&] { return source.twist(0.1F); }),
                     .lse = step.lse(),
                     .sinks = source.maybe(per_head),
                     .alibi_slopes = source.maybe(per_head),
                     .kv_scales = draw_scales(source, spec)};
  if (spec.topk) {
    if (step.products(true) > kMaxProducts) return false;
    options.alibi_slopes.reset();
    options.indices = step.lists(*spec.topk, spec.index_block_size.value_or(1), /*rounds_up=*/true,
                                 source.maybe([&] { return spec.kv_heads; }));
  }
  const bool has_run = step.run<Plan>(
      spec,
      [&](const Binding& binding) {
        const View k = step.own(spec.head_dim), v = step.own(spec.v_dim());
        Step::try_append(binding, k, v, k_cache, v_cache, options.kv_scales);
        binding.run(q, k_cache, v_cache, out, options);
        for (const SequenceDescription& sequence : binding.describe().sequences)
          has_shared = has_shared || sequence.shared_keys > 0;
      },
      [&] {
        octavo::attention(q, k_cache, v_cache, step.batch, out, options, spec.variant,
                          spec.kv_format, spec.index_block_size);
      },
      [&](CStep& bound) {
        const View k = step.own(spec.head_dim), v = step.own(spec.v_dim());
        bound.try_append(k, k_cache, v, v_cache, options.kv_scales);
        bound.run(q, k_cache, v_cache, out, options);
      });
  return to_share ? has_shared : has_run;
}

}  // namespace

bool attention(Source& source) {
  return attend(source, draw_attention(source), /*to_share=*/false);
}

bool shared_prefixes(Source& source) {
  const std::int64_t kv_heads = source.number(1, 2), block_size = source.size({2, 7, 16, 64, 600});
  AttentionSpec spec{.q_heads = kv_heads * source.pick({1, 2, 5}),
                     .kv_heads = kv_heads,
                     .head_dim = 16,
                     .block_size = block_size,
                     .dtype = source.dtype(),
                     .kv_format = source.pick<KvFormat>({KvFormat::kPlain, KvFormat::kK8V4}),
                     .shard = draw_shard(source, block_size)};
  spec.variant.window.left = source.maybe([&] { return source.size({600, 1030, 1500}); });
  return attend(source, spec, /*to_share=*/true);
}

bool mla(Source& source) {
  const MlaSpec spec = draw_mla(source);
  Step step(source, checked<MlaPlan>(spec));
  const MutableView cache = step.cache(spec.row_size()), q = step.q(), out = step.out();
  MlaOptions options{.scale = source.twist(0.1F), .lse = step.lse(), .sinks = source.maybe([&] {
                       return source.floats(0.5F, spec.heads);
                     })};
  if (step.spec.sparse() && step.products(true) > kMaxProducts) return false;
  if (spec.topk) options.indices = step.lists(*spec.topk, 1, /*rounds_up=*/true);
  if (step.spec.listing.has_extra())
    options.extra = step.extra_keys(spec.compress_ratio.value_or(1), spec.extra_topk);
  return step.run<MlaPlan>(
      spec,
      [&](const MlaBinding& binding) {
        Step::try_append(binding, step.own(spec.head_dim), cache);
        binding.run(q, cache, out, options);
        static_cast<void>(binding.describe());
      },
      [&] {
        mla_attention(q, cache, step.batch, out, options, spec.kv_format, spec.window,
                      spec.compress_ratio);
      },
      [&](CStep& bound) {
        bound.try_append(step.own(spec.head_dim), cache);
        bound.run(q, cache, out, options);
      });
}

bool indexer(Source& source) {
  IndexerVariant variant;
  if (source.one_in(3)) {
    variant.index_block_size = source.size({1, 4, 24, 128});
    variant.local_blocks = source.size({0, 1, 1});
  } else if (source.one_in(2)) {
    variant.compress_ratio = source.size({2, 4, 128});
    variant.tail = source.one_in(2);
  }
  const IndexerSpec spec{.heads = source.size({1, 3, 13, 50}),
                         .head_dim = source.size({2, 8, 38}),
                         .block_size = draw_block_size(source),
                         .dtype = source.dtype(),
                         .topk = source.size({1, 4, 20, 300}),
                         .variant = variant};
  const IndexerPlan checked_spec(spec, {});
  Step step(source, MlaSpec{.heads = spec.heads,
                            .head_dim = spec.head_dim,
                            .v_dim = spec.head_dim,
                            .block_size = spec.block_size,
                            .dtype = spec.dtype,
                            .shard = last_of_each(variant.compress_ratio)});
  const MutableView cache = step.cache(spec.head_dim), q = step.q();
  View weights;
  if (!variant.index_block_size && !source.one_in(4))
    weights =
        source.array(source.pick<DType>({spec.dtype, DType::kFloat32}), {step.rows, spec.heads});
  const MutableView out = variant.index_block_size
                              ? source.array(DType::kInt32, {step.rows, spec.heads, spec.topk})
                              : source.array(DType::kInt32, {step.rows, spec.width()});
  return step.run<IndexerPlan>(
      spec,
      [&](const IndexerBinding& binding) {
        Step::try_append(binding, step.own(spec.head_dim), cache);
        binding.run(q, weights, cache, out);
      },
      [&] { indexer_topk(q, weights, cache, step.batch, out, variant); },
      [&](CStep& bound) {
        bound.try_append(step.own(spec.head_dim), cache);
        bound.run_indexer(q, weights, cache, out);
      });
}

bool append(Source& source) {
  const AttentionLayer spec =
      source.one_in(2) ? checked<MlaPlan>(draw_mla(source)) : checked<Plan>(draw_attention(source));
  Step step(source, spec);
  const std::int64_t end =
      std::clamp<std::int64_t>(step.limits.num_blocks, 0, kMaxBlocks) * spec.block_size;
  Integers slots(step.rows);
  for (std::int64_t& slot : slots) slot = end - 1 - source.number(0, end);
  const MutableView k_cache = step.cache(spec.k_size());
  const View k = step.own(spec.head_dim), where = source.integers(slots);
  if (spec.latent) {
    append_mla(k, k_cache, where, source.twist(spec.v_dim()), spec.kv_format);
  } else {
    const View v = step.own(spec.v_dim());
    const MutableView v_cache = step.cache(spec.v_size());
    append_kv(k, v, k_cache, v_cache, where, draw_scales(source, spec), spec.kv_format);
  }
  return where.shape[0] > 0 && entry(where, 0) >= 0;
}

bool merge(Source& source) {
  const DType dtype = source.dtype();
  const std::int64_t tokens = source.size({1, 5}), heads = source.size({1, 3});
  const std::int64_t dim = source.size({1, 19, 64, kMaxMlaDim});
  std::vector<View> outs(source.number(0, 3)), lses(outs.size());
  for (View& part : outs) part = source.array(dtype, {tokens, heads, dim});
  for (View& part : lses) part = source.array(DType::kFloat32, {tokens, heads});
  const MutableView out = source.array(dtype, {tokens, heads, dim});
  const MutableView lse = source.array(DType::kFloat32, {tokens, heads});
  if (source.one_in(4)) {
    std::vector<octavo_array> parts;
    for (const auto* views : {&outs, &lses})
      std::ranges::transform(*views, std::back_inserter(parts), to_c);
    const octavo_merge_args args{
        0, std::ssize(outs), parts.data(), parts.data() + outs.size(), to_c(out), to_c(lse)};
    check(octavo_merge_states(sized(source, args), nullptr));
  } else {
    merge_states(outs, lses, out, lse);
  }
  return tokens > 0 && heads > 0;
}

}  // namespace octavo::fuzz
