// The arrays and small batches that the tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "octavo/octavo.h"

namespace octavo::test {

/// An array whose every byte, and 64 more on either side, start as `junk`. 0xff is NaN in every
/// format.
class Guarded {
 public:
  Guarded(DType dtype, std::initializer_list<std::int64_t> shape, std::byte junk = std::byte{0xff});
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded();

  [[nodiscard]] std::span<std::byte> bytes() const;

  MutableView view;

 private:
  std::byte junk_;
  std::size_t size_;
  std::unique_ptr<std::byte[]> memory_;
};

/// Entries `first` to `first + count - 1` of the first axis.
MutableView rows_of(MutableView view, std::int64_t first, std::int64_t count = 1);

/// Fills a contiguous array with 0xff.
void poison(const MutableView& view);

/// Row by row, the bytes of contiguous arrays that have as many rows as the first.
std::vector<std::byte> bytes_of(std::initializer_list<View> views);

/// An array of one head, without that axis.
MutableView only_head(MutableView view);

using Integers = std::vector<std::int64_t>;

inline View view_of(const Integers& values) {
  return {values.data(), DType::kInt64, {std::ssize(values)}};
}

/// The step of one query over `keys` keys, which all lie in page 0.
struct OneQuery {
  explicit OneQuery(std::int64_t count) : keys(count) {}
  OneQuery(const OneQuery&) = delete;
  OneQuery& operator=(const OneQuery&) = delete;

  const std::int64_t keys, one = 1, page = 0;
  const Batch batch{.query_lens = {&one, DType::kInt64, {1}},
                    .kv_lens = {&keys, DType::kInt64, {1}},
                    .block_table = {&page, DType::kInt64, {1, 1}}};
  const Limits limits{.num_blocks = 1, .max_tokens = 1, .max_seqs = 1, .max_kv_len = keys};
};

inline auto each_dtype() {
  return testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16);
}

inline std::string name_of_dtype(const testing::TestParamInfo<DType>& test) {
  return std::string(dtype_name(test.param));
}

}  // namespace octavo::test
