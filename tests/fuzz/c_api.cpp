#include "c_api.h"

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <utility>

namespace octavo::fuzz {
namespace {

// C numbers the dtypes from 1.
std::int64_t number_of(DType dtype) { return static_cast<std::int64_t>(dtype) + 1; }

const char* name_of(KvFormat format) {
  return format == KvFormat::kPlain ? nullptr : detail::format_of(format).name.data();
}

octavo_shard shard_of(const Shard& shard) { return {shard.rank, shard.world, shard.interleave}; }

// A number becomes an array of one element.
template <class Number>
octavo_array number_or_array(Source& source, const std::variant<Number, View>& value, DType dtype) {
  if (const View* view = std::get_if<View>(&value)) return to_c(*view);
  std::byte* const copy = source.zeros(sizeof(Number));
  std::memcpy(copy, &std::get<Number>(value), sizeof(Number));
  return to_c(View(copy, dtype, {1}));
}

}  // namespace

void check(octavo_status status) {
  if (status == OCTAVO_OK) return;
  if (status == OCTAVO_INVALID_ARGUMENT || status == OCTAVO_WRONG_DTYPE ||
      status == OCTAVO_POOL_FULL)
    throw std::invalid_argument(octavo_last_error());
  std::fprintf(stderr, "status %d: %s\n", status, octavo_last_error());
  std::abort();
}

octavo_array to_c(const std::optional<View>& view) {
  octavo_array array{};
  if (!view || view->rank == 0) return array;
  array.data = const_cast<void*>(view->data);
  array.dtype = number_of(view->dtype);
  array.rank = view->rank;
  std::ranges::copy(view->shape, array.shape);
  std::uint64_t stride = 1;  // Unsigned, so that it wraps.
  for (int axis = std::clamp(view->rank, 0, kMaxRank) - 1; axis >= 0; --axis) {
    array.strided |= std::cmp_not_equal(view->strides[axis], stride) ? 1 : 0;
    stride *= view->shape[axis];
  }
  if (array.strided != 0) std::ranges::copy(view->strides, array.strides);
  return array;
}

octavo_limits CStep::limits_of(const Limits& limits) {
  return {0,
          limits.max_tokens,
          limits.max_seqs,
          limits.max_kv_len,
          limits.num_blocks,
          limits.num_blocks,
          limits.max_threads.value_or(0),
          {}};
}

const octavo_context* CStep::context() {
  if (source_.one_in(2)) return nullptr;
  octavo_context context{};
  context.threads = source_.size({1, 2, 3});
  context.executor = [](void*, std::int64_t count, void (*work)(void*, std::int64_t), void* task) {
    while (count-- > 0) work(task, count);
  };
  return sized(source_, context);
}

template <class Spec, class Make>
void CStep::make_plan(Make make, const Spec& spec, const octavo_limits* limits) {
  // The arrays were made for the whole spec, so its size is true.
  Spec own = spec;
  own.size = sizeof own;
  octavo_plan* plan = nullptr;
  check(make(&own, limits, context(), &plan));
  plan_.reset(plan);
}

void CStep::make_plan(const AttentionSpec& spec, const octavo_limits* limits) {
  const auto& [window, chunk, chunk_lookback, clamp_ranges, softcap] = spec.variant;
  make_plan(octavo_plan_attention,
            octavo_attention_spec{
                0, spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_head_dim.value_or(0),
                spec.block_size, number_of(spec.dtype), name_of(spec.kv_format),
                window.left.value_or(0), window.right.value_or(0), chunk.value_or(0),
                chunk_lookback, clamp_ranges, softcap.value_or(0), spec.topk.value_or(0),
                spec.index_block_size.value_or(0), shard_of(spec.shard)},
            limits);
}

void CStep::make_plan(const MlaSpec& spec, const octavo_limits* limits) {
  make_plan(octavo_plan_mla,
            octavo_mla_spec{0, spec.heads, spec.head_dim, spec.v_dim, spec.block_size,
                            number_of(spec.dtype), name_of(spec.kv_format), spec.window.value_or(0),
                            spec.topk.value_or(0), spec.compress_ratio.value_or(0),
                            spec.extra_topk.value_or(0), shard_of(spec.shard)},
            limits);
}

void CStep::make_plan(const IndexerSpec& spec, const octavo_limits* limits) {
  const auto& [ratio, tail, block, local_blocks] = spec.variant;
  make_plan(
      octavo_plan_indexer,
      octavo_indexer_spec{0, spec.heads, spec.head_dim, spec.block_size, number_of(spec.dtype),
                          spec.topk, ratio, tail, block.value_or(0), local_blocks},
      limits);
}

void CStep::make_plan(const GatedDeltaSpec& spec, const octavo_limits* limits) {
  make_plan(octavo_plan_gated_delta,
            octavo_gated_delta_spec{0, spec.k_heads, spec.v_heads, spec.k_dim, spec.v_dim,
                                    number_of(spec.dtype), spec.normalize_qk},
            limits);
}

void CStep::make_plan(const Mamba2Spec& spec, const octavo_limits* limits) {
  make_plan(octavo_plan_mamba2,
            octavo_mamba2_spec{0, spec.heads, spec.groups, spec.head_dim, spec.state_dim,
                               number_of(spec.dtype)},
            limits);
}

void CStep::make_plan(const Conv1dSpec& spec, const octavo_limits* limits) {
  make_plan(octavo_plan_conv1d,
            octavo_conv1d_spec{0, spec.channels, spec.width, number_of(spec.dtype),
                               spec.activation == Activation::kNone ? nullptr : "silu"},
            limits);
}

void CStep::bind(const Batch& batch) {
  octavo_plan_info info{};
  info.size = sizeof info;
  check(octavo_plan_get_info(plan_.get(), &info));
  check(octavo_plan_get_info(plan_.get(), sized(source_, info)));
  const std::span<std::byte> scratch = source_.scratch(info.scratch_bytes);
  // Its size is true, since a step without its kv_starts could take hours.
  const octavo_batch own{sizeof own,
                         to_c(batch.query_lens),
                         to_c(batch.kv_lens),
                         to_c(batch.block_table),
                         number_or_array(source_, batch.causal, DType::kBool),
                         to_c(batch.ranges),
                         to_c(batch.parents),
                         to_c(batch.q_starts),
                         to_c(batch.kv_starts),
                         to_c(batch.state_slots),
                         number_or_array(source_, batch.has_state, DType::kBool),
                         to_c(batch.save_slots)};
  check(octavo_bind(plan_.get(), scratch.data(), std::ssize(scratch), &own, context()));
  source_.tamper(scratch);
  check(octavo_check(plan_.get(), nullptr));
}

void CStep::try_append(const View& k, const View& k_cache, const View& v, const View& v_cache,
                       const KvScales& scales) {
  octavo_append_args args{0, to_c(k), to_c(v), to_c(k_cache), to_c(v_cache), {}, {}, {}};
  if (v.rank != 0) {
    args.k_scale = number_or_array(source_, scales.k, DType::kFloat32);
    args.v_scale = number_or_array(source_, scales.v, DType::kFloat32);
  }
  if (source_.one_in(4)) args.slots = to_c(source_.integers({0}, {k.shape[0]}));
  try {
    check(octavo_append(plan_.get(), sized(source_, args), context()));
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch)
  }
}

void CStep::run(const View& q, const View& k_cache, const View& v_cache, const View& out,
                const RunOptions& options) {
  const octavo_attention_args args{0,
                                   to_c(q),
                                   to_c(k_cache),
                                   to_c(v_cache),
                                   to_c(out),
                                   to_c(options.lse),
                                   options.scale.value_or(0),
                                   number_or_array(source_, options.kv_scales.k, DType::kFloat32),
                                   number_or_array(source_, options.kv_scales.v, DType::kFloat32),
                                   to_c(options.sinks),
                                   to_c(options.alibi_slopes),
                                   to_c(options.indices)};
  check(octavo_run_attention(plan_.get(), sized(source_, args), context()));
}

void CStep::run(const View& q, const View& kv_cache, const View& out, const MlaOptions& options) {
  const ExtraKeys extra = options.extra.value_or(ExtraKeys{});
  const octavo_mla_args args{0,
                             to_c(q),
                             to_c(kv_cache),
                             to_c(out),
                             to_c(options.lse),
                             options.scale,
                             to_c(options.sinks),
                             to_c(options.indices),
                             to_c(extra.kv_cache),
                             to_c(extra.block_table),
                             to_c(extra.indices)};
  check(octavo_run_mla(plan_.get(), sized(source_, args), context()));
}

void CStep::run_indexer(const View& q, const View& weights, const View& k_cache, const View& out) {
  const octavo_indexer_args args{0, to_c(q), to_c(weights), to_c(k_cache), to_c(out)};
  check(octavo_run_indexer(plan_.get(), sized(source_, args), context()));
}

void CStep::run(const GatedDeltaSpec::Inputs& inputs, const View& state, const View& out) {
  const auto& [q, k, v, g, beta, scale] = inputs;
  const octavo_gated_delta_args args{0,          to_c(q),     to_c(k),   to_c(v),          to_c(g),
                                     to_c(beta), to_c(state), to_c(out), scale.value_or(0)};
  check(octavo_run_gated_delta(plan_.get(), sized(source_, args), context()));
}

void CStep::run(const Mamba2Spec::Inputs& inputs, const View& state, const View& out) {
  const auto& [x, dt, a, b, c, d] = inputs;
  const octavo_mamba2_args args{0,       to_c(x), to_c(dt),    to_c(a),  to_c(b),
                                to_c(c), to_c(d), to_c(state), to_c(out)};
  check(octavo_run_mamba2(plan_.get(), sized(source_, args), context()));
}

void CStep::run(const Conv1dSpec::Inputs& inputs, const View& state, const View& out) {
  const auto& [x, weight, bias] = inputs;
  const octavo_conv1d_args args{0, to_c(x), to_c(weight), to_c(bias), to_c(state), to_c(out)};
  check(octavo_run_conv1d(plan_.get(), sized(source_, args), context()));
}

}  // namespace octavo::fuzz
