#pragma once

#include <optional>

#include "arguments.h"
#include "octavo/batch.h"

namespace octavo::python {

struct FlagsObject : nb::object {
  NB_OBJECT_DEFAULT(FlagsObject, object, "bool | octavo._types.Integers", accept_any)
};

/// A Batch that keeps its arrays alive.
class OwnedBatch {
 public:
  OwnedBatch(const Check& check, nb::handle query_lens, nb::handle kv_lens, nb::handle block_table,
             std::optional<std::int64_t> num_seqs, nb::handle causal,
             const std::optional<IntegersObject>& ranges,
             const std::optional<IntegersObject>& parents);

  OwnedBatch(const OwnedBatch&) = delete;
  OwnedBatch& operator=(const OwnedBatch&) = delete;
  ~OwnedBatch() = default;

  [[nodiscard]] const Batch& batch(const Check& check) const {
    arrays_.check_unmoved(check);
    check_table(check);
    return batch_;
  }
  void check_table(const Check& check) const { table_.check_unmoved(check); }

 private:
  Arrays arrays_;
  Array table_;
  Batch batch_;
};

}  // namespace octavo::python
