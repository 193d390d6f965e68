#include "octavo/attention.h"

#include <nanobind/stl/pair.h>

#include <utility>
#include <vector>

#include "batch.h"
#include "run_arguments.h"

namespace octavo::python {
namespace {

std::optional<DType> explicit_dtype(const Check& check, const std::optional<DTypeObject>& dtype) {
  return dtype ? std::optional(dtype_of(check, *dtype)) : std::nullopt;
}

void check_dtype(const Check& check, Name name, const Array& array, std::optional<DType> dtype) {
  if (dtype) check.dtype(name, array.view().dtype, {*dtype});
}

ArrayObject attention(const ArrayObject& q, const ArrayObject& k_cache, const ArrayObject& v_cache,
                      const IntegersObject& query_lens, const IntegersObject& kv_lens,
                      const IntegersObject& block_table, std::optional<float> scale,
                      const FlagsObject& causal, const std::optional<DTypeObject>& dtype_object,
                      const std::optional<ArrayObject>& out, bool return_lse) {
  const Check check("attention");
  const auto dtype = explicit_dtype(check, dtype_object);
  const OwnedBatch batch(check, query_lens, kv_lens, block_table, std::nullopt, causal);
  RunArguments args(check, q, k_cache, v_cache, out, dtype);
  check_dtype(check, "q", args.q, dtype);
  args.options.scale = scale;
  nb::object result = args.result;
  if (return_lse) {
    const ArrayObject lse = empty_like(q, {args.q.size(0), args.q.size(1)}, /*float32=*/true);
    args.set_lse(check, lse);
    result = nb::make_tuple(args.result, lse);
  }
  {
    const nb::gil_scoped_release release;
    octavo::attention(args.q.view(), args.k_cache.view(), args.v_cache.view(), batch.batch(),
                      args.out.view(), args.options);
  }
  return nb::borrow<ArrayObject>(result);
}

void append_kv(const ArrayObject& k, const ArrayObject& v, const ArrayObject& k_cache,
               const ArrayObject& v_cache, const IntegersObject& slots,
               const std::optional<DTypeObject>& dtype_object) {
  const Check check("append_kv");
  const auto dtype = explicit_dtype(check, dtype_object);
  const Array keys = Array::input(check, "k", k, dtype);
  const Array values = Array::input(check, "v", v, dtype);
  const Array key_pages = Array::output(check, "k_cache", k_cache, dtype);
  const Array value_pages = Array::output(check, "v_cache", v_cache, dtype);
  const Array slot_list = Array::integers(check, "slots", slots);
  check_dtype(check, "k", keys, dtype);
  const nb::gil_scoped_release release;
  octavo::append_kv(keys.view(), values.view(), key_pages.view(), value_pages.view(),
                    slot_list.view());
}

struct Parts {
  Parts(const Check& check, const char* name, nb::handle objects, std::optional<DType> dtype) {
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
  const auto dtype = explicit_dtype(check, dtype_object);
  const Parts out_parts(check, "outs", outs, dtype);
  const Parts lse_parts(check, "lses", lses, std::nullopt);
  const Array& first = out_parts.arrays[0];
  check_dtype(check, {"outs", 0}, first, dtype);
  const nb::object like = outs[0];
  std::pair result{empty_like(like, {first.size(0), first.size(1), first.size(2)}),
                   empty_like(like, {first.size(0), first.size(1)}, /*float32=*/true)};
  const Array out = Array::output(check, "out", result.first, dtype);
  const Array lse = Array::output(check, "lse", result.second);
  {
    const nb::gil_scoped_release release;
    octavo::merge_states(out_parts.views, lse_parts.views, out.view(), lse.view());
  }
  return result;
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", attention, "q"_a, "k_cache"_a, "v_cache"_a, "query_lens"_a, "kv_lens"_a,
             "block_table"_a, nb::kw_only(), "scale"_a = nb::none(), "causal"_a = true,
             "dtype"_a = nb::none(), "out"_a = nb::none(), "return_lse"_a = false,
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
    dtype: ``"bfloat16"`` to take uint16 arrays as its bits, since NumPy has no such type.
    out: ``[tokens, q_heads, v_head_dim]`` to fill, in the dtype of ``q`` or float32.
    return_lse: Whether to return ``lse`` too: ``[tokens, q_heads]`` float32, base e.

Returns:
    ``out``, or ``(out, lse)``. A row that is padding or sees no key has out 0 and lse -inf.)");

  module.def("append_kv", append_kv, "k"_a, "v"_a, "k_cache"_a, "v_cache"_a, "slots"_a,
             nb::kw_only(), "dtype"_a = nb::none(),
             R"(Store token ``t`` in page ``slots[t] // block_size``, row ``slots[t] % block_size``.

``k`` and ``v`` are ``[tokens, kv_heads, dim]``. A token with a negative slot is neither read
nor stored. Of several tokens with one slot, the last wins. ``dtype`` is as in ``attention``.)");

  module.def("merge_states", merge_states, "outs"_a, "lses"_a, nb::kw_only(),
             "dtype"_a = nb::none(),
             R"(Join results over disjoint sets of keys, and return ``(out, lse)`` over their union.

Each of ``outs`` is ``[tokens, heads, dim]``, and each of ``lses`` ``[tokens, heads]`` float32.
A row whose lse is -inf is not read. ``dtype`` is as in ``attention``.)");
}

}  // namespace octavo::python
