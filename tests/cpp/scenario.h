// A batch with junk in all of its padding and guard bytes round all of its arrays.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "arrays.h"
#include "octavo/octavo.h"
#include "paged_cache.h"
#include "reference.h"
#include "schedule/layer.h"

namespace octavo::test {

/// A float32 output shows errors that a 16-bit one would round away. A bfloat16 output has kernels
/// of its own.
struct Precision {
  DType dtype;
  bool float_out;

  friend std::ostream& operator<<(std::ostream& stream, const Precision& precision) {
    return stream << dtype_name(precision.dtype) << (precision.float_out ? "" : "_throughout");
  }
};

inline auto each_precision() {
  return testing::Values(Precision{DType::kFloat32, true}, Precision{DType::kBFloat16, true},
                         Precision{DType::kFloat16, true}, Precision{DType::kBFloat16, false});
}

class Scenario {
 public:
  /// Stores the keys that some query sees, but for the step's own. All other slots are padding.
  explicit Scenario(Setting setting);

  /// Binds, appends the step's own keys, and runs.
  void run();
  [[nodiscard]] Description describe() const;

  /// Runs, and compares every row with float64 attention. As in FlashAttention's tests, the largest
  /// error may be twice that of plain attention in the output's own precision.
  [[nodiscard]] testing::AssertionResult is_right();

  /// Runs, and compares random rows with float64 attention, until that has taken about `products`
  /// multiply-adds. Plain attention is often nearly exact by luck on so few rows, so here the
  /// formats' precisions bound the error. Each of the other rows must lie among the values.
  [[nodiscard]] testing::AssertionResult is_right_in_sample(Random& random, std::int64_t products);

  /// The bytes of out and lse, for `count` queries of a sequence from `first` on, and the first
  /// `group` heads of each KV head.
  [[nodiscard]] std::vector<std::byte> bits(std::size_t seq, std::int64_t first, std::int64_t count,
                                            std::int64_t group) const;

  /// The first channel of one head of a token.
  [[nodiscard]] double output(std::int64_t token, std::int64_t head = 0) const;

  /// Overwrites one of the step's own values with NaN.
  void spoil_value(std::int64_t token);

 private:
  using Part = Reference::Part;

  void fill_step(std::int64_t index);
  void fill_cache(std::int64_t index, Part part, PagedCache& cache);
  void add_lists(const Seq& seq, Part part, std::vector<std::int32_t>& lists) const;
  void put_rows(const Seq& seq, Part part, std::int32_t key, const MutableView& rows,
                std::int64_t token) const;
  [[nodiscard]] Reference::Stored stored(std::int64_t seq) const;
  [[nodiscard]] testing::AssertionResult padding_is_intact() const;

  const Setting setting_;
  const Reference reference_{setting_};
  const AttentionLayer layer_;
  PagedCache cache_{setting_, layer_, Reference::kKey};
  std::optional<PagedCache> extra_;
  const Limits limits_;
  const std::variant<Plan, MlaPlan> plan_;
  std::optional<std::variant<Binding, MlaBinding>> binding_;
  const bool appends_;  // Not if a sequence has more queries than keys.
  std::vector<std::int32_t> first_tokens_{0}, query_lens_, kv_lens_, kv_starts_, causal_;
  std::vector<std::int32_t> lists_, extra_lists_;
  std::vector<float> sinks_, slopes_;
  Guarded scratch_, q_, k_, v_, out_, lse_;
};

inline testing::AssertionResult is_right(const Setting& setting) {
  return Scenario(setting).is_right();
}

}  // namespace octavo::test
