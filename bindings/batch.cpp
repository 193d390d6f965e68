#include "batch.h"

namespace octavo::python {

OwnedBatch::OwnedBatch(const Check& check, nb::handle query_lens, nb::handle kv_lens,
                       nb::handle block_table, std::optional<std::int64_t> num_seqs,
                       nb::handle causal, const std::optional<IntegersObject>& ranges,
                       const std::optional<IntegersObject>& parents)
    : table_(Array::integers(check, "block_table", block_table, 2)),
      batch_{.query_lens = arrays_.hold(Array::integers(check, "query_lens", query_lens)),
             .kv_lens = arrays_.hold(Array::integers(check, "kv_lens", kv_lens)),
             .block_table = table_.view(),
             .num_seqs = num_seqs} {
  if (parents) batch_.parents = arrays_.hold(Array::integers(check, "parents", *parents));
  if (ranges) {
    batch_.ranges = arrays_.hold(Array::integers(check, "ranges", *ranges, 3));
    // Lists without any range cannot show their last size.
    if (batch_.ranges->rank == 3 && batch_.ranges->shape[1] == 0) batch_.ranges->shape[2] = 2;
  }
  if (is_bool(causal)) {
    batch_.causal = PyObject_IsTrue(causal.ptr()) == 1;
  } else if (PySequence_Check(causal.ptr()) != 0 && !nb::isinstance<nb::str>(causal)) {
    batch_.causal = View(arrays_.hold(Array::integers(check, "causal", causal)));
  } else {
    check.fail<TypeError>("causal is ", nb::repr(causal).c_str(),
                          ", but must be a bool, or one for each sequence");
  }
}

void bind_batch(nb::module_& module) {
  nb::class_<OwnedBatch>(module, "Batch", R"(The sequences of one step.

``query_lens`` and ``kv_lens`` are ``[seqs]``; a ``kv_len`` counts the step's own tokens.
``block_table`` is ``[seqs, max_blocks]``. Each is an int32 or int64 array, which is read by
``Plan.bind`` and not before, or a list, which is copied. ``causal`` is one flag or ``[seqs]``.
``ranges`` and ``parents`` are as in ``attention``.

A sequence whose ``query_len`` is 0, or that stands past ``num_seqs``, is padding. Its
``kv_len`` and table row may hold anything, and so may each table entry that no query sees.)")
      .def(
          "__init__",
          [](OwnedBatch* self, const IntegersObject& query_lens, const IntegersObject& kv_lens,
             const IntegersObject& block_table, std::optional<std::int64_t> num_seqs,
             const FlagsObject& causal, const std::optional<IntegersObject>& ranges,
             const std::optional<IntegersObject>& parents) {
            new (self) OwnedBatch(Check("Batch"), query_lens, kv_lens, block_table, num_seqs,
                                  causal, ranges, parents);
          },
          "query_lens"_a, "kv_lens"_a, "block_table"_a, nb::kw_only(), "num_seqs"_a = nb::none(),
          "causal"_a = true, "ranges"_a = nb::none(), "parents"_a = nb::none());
}

}  // namespace octavo::python
