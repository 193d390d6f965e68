#include "octavo/attention.h"

#include <nanobind/stl/pair.h>

#include <utility>
#include <vector>

#include "batch.h"
#include "options.h"

namespace octavo::python {
namespace {

ArrayObject attention(const ArrayObject& q, const ArrayObject& k_cache, const ArrayObject& v_cache,
                      const IntegersObject& query_lens, const IntegersObject& kv_lens,
                      const IntegersObject& block_table, std::optional<float> scale,
                      const FlagsObject& causal, const std::optional<WindowObject>& window,
                      std::optional<std::int64_t> chunk, std::int64_t chunk_lookback,
                      bool clamp_ranges, std::optional<float> softcap,
                      const std::optional<IntegersObject>& ranges,
                      const std::optional<IntegersObject>& parents,
                      const OptionalIntegers& q_starts, const OptionalIntegers& kv_starts,
                      const OptionalFloats& sinks, const OptionalFloats& alibi_slopes,
                      const OptionalFloats& k_scale, const OptionalFloats& v_scale,
                      const std::optional<DTypeObject>& dtype,
                      const std::optional<std::string>& kv_format,
                      const std::optional<ArrayObject>& out, bool return_lse) {
  const Check check("attention");
  const Bits bits = bits_of(check, dtype, kv_format, kAttentionFormats);
  const Variant variant{.window = window_of(check, window),
                        .chunk = chunk,
                        .chunk_lookback = chunk_lookback,
                        .clamp_ranges = clamp_ranges,
                        .softcap = softcap};
  OwnedBatch batch(check, query_lens, kv_lens, block_table, std::nullopt, causal, ranges, parents);
  batch.set_starts(check, q_starts, kv_starts);
  const Batch& sequences = batch.batch(check);
  RunArguments args(check, bits, q, k_cache, v_cache, out);
  check_stated(check, "q", args.q, bits.values);
  check_cache(check, "k_cache", args.k_cache, bits, kAttentionFormats);
  std::optional<ArrayObject> lse;
  if (return_lse) lse = empty_like(check, "q", q, {args.q.shape[0], args.q.shape[1]}, "float32");
  args.set_options(check, lse, scale, sinks, alibi_slopes, k_scale, v_scale);
  {
    const Call call(q, args.q);
    octavo::attention(args.q, args.k_cache, args.v_cache, sequences, args.out, args.options,
                      variant);
  }
  return lse ? nb::borrow<ArrayObject>(nb::make_tuple(args.result, *lse)) : args.result;
}

void append_kv(const ArrayObject& k, const ArrayObject& v, const ArrayObject& k_cache,
               const ArrayObject& v_cache, const IntegersObject& slots,
               const OptionalFloats& k_scale, const OptionalFloats& v_scale,
               const std::optional<DTypeObject>& dtype,
               const std::optional<std::string>& kv_format) {
  const Check check("append_kv");
  const Bits bits = bits_of(check, dtype, kv_format, kAttentionFormats);
  const AppendArguments args(check, bits, k, v, k_cache, v_cache, k_scale, v_scale);
  const Array slot_list = Array::integers(check, "slots", slots);
  check_stated(check, "k", args.k, bits.values);
  check_cache(check, "k_cache", args.k_cache, bits, kAttentionFormats);
  const Call call(k, args.k);
  octavo::append_kv(args.k, args.v, args.k_cache, args.v_cache, slot_list.view(), args.scales);
}

struct Parts {
  static constexpr std::int64_t kMost = std::int64_t{1} << 16;

  Parts(const Check& check, const char* name, nb::handle objects, std::optional<DType> dtype) {
    check_length(check, name, objects, kMost);
    for (const nb::handle object : objects) {
      arrays.push_back(Array::input(check, {name, std::ssize(arrays)}, object, dtype));
      views.emplace_back(arrays.back().view());
    }
    if (arrays.empty()) check.fail(name, " is empty, but must hold at least one part");
  }

  std::vector<Array> arrays;
  std::vector<View> views;
};

std::pair<ArrayObject, ArrayObject> merge_states(const nb::typed<nb::sequence, ArrayObject>& outs,
                                                 const nb::typed<nb::sequence, ArrayObject>& lses,
                                                 const std::optional<DTypeObject>& dtype_object) {
  const Check check("merge_states");
  const auto dtype = bits_of(check, dtype_object).values;
  const Parts out_parts(check, "outs", outs, dtype);
  const Parts lse_parts(check, "lses", lses, std::nullopt);
  const Array& first = out_parts.arrays[0];
  check_stated(check, {"outs", 0}, first.view(), dtype);
  const nb::object like = outs[0];
  std::pair result{
      empty_like(check, {"outs", 0}, like, {first.size(0), first.size(1), first.size(2)}),
      empty_like(check, {"outs", 0}, like, {first.size(0), first.size(1)}, "float32")};
  const Array out = Array::output(check, "out", result.first, dtype);
  const Array lse = Array::output(check, "lse", result.second);
  {
    const Call call(like, first.view());
    octavo::merge_states(out_parts.views, lse_parts.views, out.view(), lse.view());
  }
  return result;
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attention, "q"_a, "k_cache"_a, "v_cache"_a, "query_lens"_a, "kv_lens"_a,
             "block_table"_a, nb::kw_only(), "scale"_a = nb::none(), "causal"_a = true,
             "window"_a = nb::none(), "chunk"_a = nb::none(), "chunk_lookback"_a = 0,
             "clamp_ranges"_a = false, "softcap"_a = nb::none(), "ranges"_a = nb::none(),
             "parents"_a = nb::none(), "q_starts"_a = nb::none(), "kv_starts"_a = nb::none(),
             "sinks"_a = nb::none(), "alibi_slopes"_a = nb::none(), "k_scale"_a = nb::none(),
             "v_scale"_a = nb::none(), "dtype"_a = nb::none(), "kv_format"_a = nb::none(),
             "out"_a = nb::none(), "return_lse"_a = false,
             R"(Paged attention over a mixed batch, in one call.

Arrays are NumPy or torch, with any strides whose last is 1, and are used in place.

Args:
    q: ``[tokens, q_heads, head_dim]``: the sequences back to back, then any padding.
    k_cache: ``[blocks, block_size, kv_heads, head_dim]``.
    v_cache: The same, with a last size of its own.
    query_lens: ``[seqs]``. A sequence with 0 is padding.
    kv_lens: ``[seqs]``, with this step's tokens: query ``i`` stands at position
        ``kv_len - query_len + i``.
    block_table: ``[seqs, max_blocks]`` page ids.
    scale: Multiplies ``q . k``; by default ``head_dim ** -0.5``.
    causal: One flag, or ``[seqs]``.
    window: A query at ``p`` sees keys ``j`` with ``abs(p - j) < window``. A pair admits
        ``p - left <= j <= p + right``, with None for no bound.
    chunk: In place of a window: a query sees no key before its own chunk of this size.
    chunk_lookback: How many earlier chunks it sees too.
    clamp_ranges: Whether the window's left bound holds inside ``ranges`` too.
    softcap: Each scaled score ``s`` becomes ``softcap * tanh(s / softcap)``.
    ranges: ``[seqs, max_ranges, 2]``: the first and last position of spans whose queries also
        see the whole span. They lie in order and apart; two equal ends are a filler.
    parents: ``[tokens]``, for draft trees: each token's parent, counted from its sequence's
        first token, whose own is -1. A chain (-1, 0, 1, ...) changes nothing.
    q_starts: ``[seqs]``: the position of the first query, if not ``kv_len - query_len``.
    kv_starts: ``[seqs]``: the first key that any query sees. Those before it are padding.
    sinks: ``[q_heads]`` float32: one more logit with no value. It counts in ``lse``.
    alibi_slopes: ``[q_heads]`` float32: ``slope * abs(p - j)`` is taken off each score.
    k_scale: For FP8 and NVFP4, a number or ``[kv_heads]``: a key is the stored one times this.
    v_scale: The same for values.
    dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
    kv_format: What uint8 caches hold: ``"fp8_e4m3"``, or ``"nvfp4"``, in which a row of ``dim``
        channels has ``dim // 2 + dim // 16`` bytes.
    out: ``[tokens, q_heads, v_head_dim]`` to fill, in the dtype of ``q`` or float32.
    return_lse: Whether to return ``lse`` too: ``[tokens, q_heads]`` float32, base e.

Returns:
    ``out``, or ``(out, lse)``. A row that is padding or sees no key has out 0 and lse -inf,
    or its sink if it is live and has one.)");

  module.def("append_kv", append_kv, "k"_a, "v"_a, "k_cache"_a, "v_cache"_a, "slots"_a,
             nb::kw_only(), "k_scale"_a = nb::none(), "v_scale"_a = nb::none(),
             "dtype"_a = nb::none(), "kv_format"_a = nb::none(),
             R"(Store token ``t`` in page ``slots[t] // block_size``, row ``slots[t] % block_size``.

``k`` and ``v`` are ``[tokens, kv_heads, dim]``. A token with a negative slot is neither read
nor stored. Of several tokens with one slot, the last wins. A quantized cache gets
``x / scale``, saturated. The keywords are as in ``attention``.)");

  module.def("merge_states", merge_states, "outs"_a, "lses"_a, nb::kw_only(),
             "dtype"_a = nb::none(),
             R"(Join results over disjoint sets of keys, and return ``(out, lse)`` over their union.

Each of ``outs`` is ``[tokens, heads, dim]``, and each of ``lses`` ``[tokens, heads]`` float32.
A row whose lse is -inf is not read. ``dtype`` is as in ``attention``.)");
}

}  // namespace octavo::python
