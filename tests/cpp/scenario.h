// A batch with NaN in all of its padding and guard bytes round all of its arrays.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "arrays.h"
#include "octavo/octavo.h"
#include "schedule/layer.h"

namespace octavo::test {

/// A request's data follow from its seed alone, wherever it stands in a batch.
struct Seq {
  std::int32_t query_len = 0;
  std::int32_t kv_len = 0;
  bool causal = true;
  std::uint32_t seed = 0;
};

struct Setting {
  AttentionSpec spec = {.q_heads = 4, .kv_heads = 2, .head_dim = 64, .block_size = 16};
  std::vector<Seq> seqs;
  bool latent = false;  ///< MLA, on the sizes of `spec`.
  bool sparse = false;  ///< MLA whose queries list their own key and every third before it.
  bool head_major = false;
  bool float_out = false;
  std::vector<float> alibi_slopes = {};
  std::int64_t threads = 2;
  std::int64_t padding = 3;  ///< Rows of q, pages and table entries beyond what is needed.
  std::uint32_t page_seed = 0;
};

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
  explicit Scenario(const Setting& setting);

  /// Binds, appends the step's own keys, and runs.
  Binding run();
  MlaBinding run_latent();

  /// Runs, and compares with float64 attention. As in FlashAttention's tests, the error may be
  /// twice that of plain attention in the output's own precision.
  [[nodiscard]] testing::AssertionResult is_right();

  /// The bytes of one sequence's out and lse.
  [[nodiscard]] std::vector<std::byte> bits(std::size_t seq) const;

  /// The first channel of one head of a token.
  [[nodiscard]] double output(std::int64_t token, std::int64_t head = 0) const;

  /// Overwrites one of the step's own values with NaN.
  void spoil_value(std::int64_t token);

 private:
  struct Data {
    std::int64_t first_token;
    // Drawn in this order, so that more heads leave the rest as it was.
    std::vector<float> k, v, q;
  };
  struct Row {
    std::vector<double> out;
    double lse;
  };

  void fill(std::size_t seq, std::int64_t first_token, std::vector<std::int32_t>& free_pages);
  void put_key(Data& data, std::int64_t position, std::int64_t slot) const;
  void read_integers_back();
  [[nodiscard]] Batch batch() const;
  template <class Real>
  [[nodiscard]] Row plain_row(std::size_t seq, std::int64_t query, std::int64_t head,
                              DType rounding) const;

  Setting setting_;
  const AttentionSpec& spec_ = setting_.spec;
  Limits limits_;
  AttentionLayer layer_;
  std::int64_t columns_;
  bool appends_;  // Not if a sequence has more queries than keys.
  std::vector<std::int32_t> query_lens_, kv_lens_, causal_, table_, lists_;
  std::vector<Data> data_;
  Guarded scratch_, q_, k_, v_, k_cache_, v_cache_, out_, lse_;
};

inline testing::AssertionResult is_right(const Setting& setting) {
  return Scenario(setting).is_right();
}

}  // namespace octavo::test
