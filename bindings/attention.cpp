#include "octavo/attention.h"

#include "ops/private.h"
#include "options.h"
#include "plan.h"

namespace octavo::python {
namespace {

using Owned = OwnedBinding<Plan>;

// A number, or an array of one element, is the scale of all heads.
Scale scale_of(Call& call, Name name, const OptionalFloats& object) {
  if (!object) return 1.0F;
  const nb::object shape = nb::getattr(*object, "shape", nb::none());
  const bool is_single = shape.equal(nb::tuple()) || shape.equal(nb::make_tuple(1));
  // Leave it on the GPU: reading it would wait for the stream, and a graph would freeze its value.
  if (is_single && nb::cast<bool>(nb::getattr(*object, "is_cuda", nb::bool_(false)))) {
    const View single = call.floats(name, *object);
    return View(single.data, single.dtype, {1}).on(single.device);
  }
  const bool is_array = is_single && !torch_of(*object).is_valid();
  float value = 0;
  if ((is_single || shape.is_none()) &&
      float_in(call.check, name, is_array ? object->attr("item")() : nb::borrow(*object), value))
    return value;
  return call.floats(name, *object);
}

KvScales scales_of(Call& call, const OptionalFloats& k, const OptionalFloats& v) {
  return {.k = scale_of(call, "k_scale", k), .v = scale_of(call, "v_scale", v)};
}

// The arrays of `append` and `append_kv`.
struct AppendViews {
  AppendViews(Call& call, nb::handle keys, nb::handle values, nb::handle k_pages,
              nb::handle v_pages)
      : k(call.input("k", keys)),
        v(call.input("v", values)),
        k_cache(call.output("k_cache", k_pages, call.stated.caches)),
        v_cache(call.output("v_cache", v_pages, call.stated.caches)) {}

  View k;
  View v;
  MutableView k_cache;
  MutableView v_cache;
};

ArrayObject new_out(const Call& call, nb::handle like, const View& q, const View& v_cache) {
  check_queries(call.check, q, "q_heads");
  const KvFormat format = call.stated.format.value_or(KvFormat::kPlain);
  if (call.stated.format && call.stated.caches)
    call.check.dtype("v_cache", v_cache.dtype, {*call.stated.caches});
  call.check.shape("v_cache", v_cache,
                   {{"blocks"},
                    {"block_size"},
                    {"kv_heads"},
                    at_most(format_of(format).packed() ? "bytes" : "v_head_dim",
                            format_of(format).v_row_size(kMaxHeadDim))});
  return empty_like(like, {q.shape[0], q.shape[1], value_channels(call.check, format, v_cache)});
}

// The arrays of `run` and `attention`. It makes `result` if there is none.
struct RunViews {
  RunViews(Call& call, nb::handle queries, nb::handle k_pages, nb::handle v_pages,
           OptionalArray& result)
      : q(call.input("q", queries)),
        k_cache(call.cache("k_cache", k_pages)),
        v_cache(call.cache("v_cache", v_pages)),
        out(call.result("out", result, call.stated.values,
                        [&] { return new_out(call, queries, q, v_cache); })) {}

  View q;
  View k_cache;
  View v_cache;
  MutableView out;
};

// Python lists are two deep, or three if each KV head has its own.
View indices_of(Call& call, nb::handle indices) {
  const auto has_items = [](nb::handle item) {
    return is_list(item) && PyObject_IsTrue(item.ptr()) == 1;
  };
  const bool per_head = has_items(indices) && has_items(indices[0]) && is_list(indices[0][0]);
  return call.integers("indices", indices, per_head ? 3 : 2);
}

RunOptions options_of(Call& call, std::optional<float> scale, const OptionalFloats& sinks,
                      const OptionalFloats& alibi_slopes, const OptionalFloats& k_scale,
                      const OptionalFloats& v_scale, const OptionalIntegers& indices) {
  RunOptions options{.scale = scale};
  if (indices) options.indices = indices_of(call, *indices);
  if (sinks) options.sinks = call.floats("sinks", *sinks);
  if (alibi_slopes) options.alibi_slopes = call.floats("alibi_slopes", *alibi_slopes);
  options.kv_scales = scales_of(call, k_scale, v_scale);
  return options;
}

void append(const Owned& self, const ArrayObject& k, const ArrayObject& v,
            const ArrayObject& k_cache, const ArrayObject& v_cache, const OptionalFloats& k_scale,
            const OptionalFloats& v_scale) {
  Call call("append", dtypes_of(self.plan.spec()));
  const Binding& binding = self.used_in(call);
  const AppendViews views(call, k, v, k_cache, v_cache);
  const KvScales scales = scales_of(call, k_scale, v_scale);
  call.run([&] { binding.append(views.k, views.v, views.k_cache, views.v_cache, scales); });
}

ArrayObject run(const Owned& self, const ArrayObject& q, const ArrayObject& k_cache,
                const ArrayObject& v_cache, OptionalArray out, const OptionalArray& lse,
                std::optional<float> scale, const OptionalFloats& sinks,
                const OptionalFloats& alibi_slopes, const OptionalFloats& k_scale,
                const OptionalFloats& v_scale, const OptionalIntegers& indices) {
  Call call("run", dtypes_of(self.plan.spec()));
  const Binding& binding = self.used_in(call);
  const RunViews views(call, q, k_cache, v_cache, out);
  RunOptions options = options_of(call, scale, sinks, alibi_slopes, k_scale, v_scale, indices);
  if (lse) options.lse = call.output("lse", *lse);
  call.run([&] { binding.run(views.q, views.k_cache, views.v_cache, views.out, options); });
  return returned(out);
}

void bind_binding(nb::module_& module) {
  nb::class_<Owned> binding(module, "Binding", R"(One step, ready to run for each layer.

It is a view of its scratch. After another ``bind`` there with the same plan and table array it
runs the new step; if its schedule is overwritten it raises. Its calls release the GIL, and
threads that share a scratch take turns.)");
  binding.def_prop_ro("spec", [](const Owned& self) { return self.plan.spec(); })
      .def("append", append, "k"_a, "v"_a, "k_cache"_a, "v_cache"_a, nb::kw_only(),
           "k_scale"_a = nb::none(), "v_scale"_a = nb::none(),
           R"(Store the step's keys and values at the end of each sequence.

``k`` and ``v`` are ``[tokens, kv_heads, dim]``; rows past ``sum(query_lens)`` are not read.
Two tokens that the table sends to one slot are refused. The scales are as in ``attention``.)");
  def(binding, "run", run, "q"_a, "k_cache"_a, "v_cache"_a, nb::kw_only(), "out"_a = nb::none(),
      "lse"_a = nb::none(), "scale"_a = nb::none(), "sinks"_a = nb::none(),
      "alibi_slopes"_a = nb::none(), "k_scale"_a = nb::none(), "v_scale"_a = nb::none(),
      "indices"_a = nb::none(),
      R"(Attend, and return ``out``. The arguments are those of ``attention``.

``lse``, if given, is a ``[tokens, q_heads]`` float32 array to fill. With ``out`` given, no
array is allocated.)");
  binding.def("check", check_binding<Plan>, kCheckDoc)
      .def("describe", describe_binding<Plan>,
           "Report each live sequence's segments, tiles, padded heads, tasks and shared keys.");
}

ArrayObject attention(const ArrayObject& q, const ArrayObject& k_cache, const ArrayObject& v_cache,
                      const IntegersObject& query_lens, const IntegersObject& kv_lens,
                      const IntegersObject& block_table, std::optional<float> scale,
                      const FlagsObject& causal, const std::optional<WindowObject>& window,
                      std::optional<std::int64_t> chunk, std::int64_t chunk_lookback,
                      bool clamp_ranges, std::optional<float> softcap,
                      const OptionalIntegers& ranges, const OptionalIntegers& parents,
                      const OptionalIntegers& q_starts, const OptionalIntegers& kv_starts,
                      const OptionalFloats& sinks, const OptionalFloats& alibi_slopes,
                      const OptionalFloats& k_scale, const OptionalFloats& v_scale,
                      const OptionalDType& dtype, const std::optional<std::string>& kv_format,
                      const OptionalIntegers& indices, std::optional<std::int64_t> index_block_size,
                      OptionalArray out, bool return_lse) {
  Call call("attention", dtypes_of("attention", dtype, kv_format));
  const Check& check = call.check;
  const Variant variant{.window = window_of(check, window),
                        .chunk = chunk,
                        .chunk_lookback = chunk_lookback,
                        .clamp_ranges = clamp_ranges,
                        .softcap = softcap};
  OwnedBatch owned(check, query_lens, kv_lens, block_table, std::nullopt, causal, ranges, parents);
  owned.set_starts(check, q_starts, kv_starts);
  const Batch& batch = owned.read_in(call);
  const RunViews views(call, q, k_cache, v_cache, out);
  check_stated(call, "q", views.q);
  check_cache(call, "k_cache", views.k_cache, /*latent=*/false);
  RunOptions options = options_of(call, scale, sinks, alibi_slopes, k_scale, v_scale, indices);
  OptionalArray lse;
  if (return_lse) options.lse = new_lse(call, lse, q, views.q, "q_heads");
  call.run([&] {
    octavo::attention(views.q, views.k_cache, views.v_cache, batch, views.out, options, variant,
                      call.stated.format, index_block_size);
  });
  return returned(out, lse);
}

void append_kv(const ArrayObject& k, const ArrayObject& v, const ArrayObject& k_cache,
               const ArrayObject& v_cache, const IntegersObject& slots,
               const OptionalFloats& k_scale, const OptionalFloats& v_scale,
               const OptionalDType& dtype, const std::optional<std::string>& kv_format) {
  Call call("append_kv", dtypes_of("append_kv", dtype, kv_format));
  const AppendViews views(call, k, v, k_cache, v_cache);
  const KvScales scales = scales_of(call, k_scale, v_scale);
  const View slot_list = call.integers("slots", slots);
  check_stated(call, "k", views.k);
  check_cache(call, "k_cache", views.k_cache, /*latent=*/false);
  call.run([&] {
    octavo::append_kv(views.k, views.v, views.k_cache, views.v_cache, slot_list, scales,
                      call.stated.format);
  });
}

void batch_slots(const IntegersObject& query_lens, const IntegersObject& kv_lens,
                 const IntegersObject& block_table, std::int64_t block_size,
                 const ArrayObject& out) {
  Call call("batch_slots");
  const Batch batch{call.integers("query_lens", query_lens), call.integers("kv_lens", kv_lens),
                    call.integers("block_table", block_table, 2)};
  const MutableView slots = call.output("out", out);
  call.run([&] { detail::batch_slots(batch, block_size, slots); });
}

}  // namespace

void bind_attention(nb::module_& module, nb::class_<AnyPlan>& plans) {
  bind_binding(module);
  def_paged_plan<Plan>(plans, "AttentionSpec", "Binding");

  def(module, "attention", attention, "q"_a, "k_cache"_a, "v_cache"_a, "query_lens"_a, "kv_lens"_a,
      "block_table"_a, nb::kw_only(), "scale"_a = nb::none(), "causal"_a = true,
      "window"_a = nb::none(), "chunk"_a = nb::none(), "chunk_lookback"_a = 0,
      "clamp_ranges"_a = false, "softcap"_a = nb::none(), "ranges"_a = nb::none(),
      "parents"_a = nb::none(), "q_starts"_a = nb::none(), "kv_starts"_a = nb::none(),
      "sinks"_a = nb::none(), "alibi_slopes"_a = nb::none(), "k_scale"_a = nb::none(),
      "v_scale"_a = nb::none(), "dtype"_a = nb::none(), "kv_format"_a = nb::none(),
      "indices"_a = nb::none(), "index_block_size"_a = nb::none(), "out"_a = nb::none(),
      "return_lse"_a = false,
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
    k_scale: For a quantized cache, a number or ``[kv_heads]``: a key is the stored one times this.
    v_scale: The same for values.
    dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
    kv_format: The name of what uint8 caches hold, such as ``"fp8_e4m3"``. docs/formats.md has
        them all, and ``AttentionSpec.row_size`` the bytes of a row.
    indices: ``[tokens, topk]`` or ``[tokens, kv_heads, topk]``: the positions in its own sequence
        that each token sees, in place of the causal rule. -1 may stand anywhere for none.
    index_block_size: With it, ``indices`` numbers blocks of this many positions, and inside a
        listed block the causal rule still holds.
    out: ``[tokens, q_heads, v_head_dim]`` to fill, in the dtype of ``q`` or float32.
    return_lse: Whether to return ``lse`` too: ``[tokens, q_heads]`` float32, base e.

Returns:
    ``out``, or ``(out, lse)``. A row that is padding or sees no key has out 0 and lse -inf,
    or its sink if it is live and has one.)");

  def(module, "_batch_slots", batch_slots, "query_lens"_a, "kv_lens"_a, "block_table"_a,
      "block_size"_a, "out"_a);
  def(module, "append_kv", append_kv, "k"_a, "v"_a, "k_cache"_a, "v_cache"_a, "slots"_a,
      nb::kw_only(), "k_scale"_a = nb::none(), "v_scale"_a = nb::none(), "dtype"_a = nb::none(),
      "kv_format"_a = nb::none(),
      R"(Store token ``t`` in page ``slots[t] // block_size``, row ``slots[t] % block_size``.

``k`` and ``v`` are ``[tokens, kv_heads, dim]``. A token with a negative slot is neither read
nor stored. Of several tokens with one slot, the last wins. A quantized cache gets
``x / scale``, saturated. The keywords are as in ``attention``.)");
}

}  // namespace octavo::python
