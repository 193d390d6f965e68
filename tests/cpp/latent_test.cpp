// MLA, the packed formats and the indexer, at sizes that an emulator can run.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "numbers.h"
#include "scenario.h"

namespace octavo::test {
namespace {

class Latent : public testing::TestWithParam<Precision> {
 protected:
  // The first sequence takes the narrow kernels on every instruction set, and the second the wide.
  static Setting setting(std::int64_t heads, std::int64_t head_dim, std::int64_t v_dim,
                         KvFormat format) {
    return {.spec = {.q_heads = heads,
                     .kv_heads = 1,
                     .head_dim = head_dim,
                     .v_head_dim = v_dim,
                     .block_size = 16,
                     .dtype = GetParam().dtype,
                     .kv_format = format},
            .seqs = {{1, 70}, {10, 37}},
            .latent = format_of(format).for_mla,
            .float_out = GetParam().float_out};
  }
};

TEST_P(Latent, AnyWidthInEitherFormat) {
  for (const KvFormat format : {KvFormat::kPlain, KvFormat::kFp8DsMla}) {
    for (const auto& [head_dim, v_dim] : {std::pair{2, 1}, {22, 19}, {402, 140}})
      EXPECT_TRUE(is_right(setting(5, head_dim, v_dim, format))) << head_dim;
  }
}

TEST_P(Latent, AttentionOverEachPackedFormat) {
  for (const KvFormat format : {KvFormat::kNvfp4, KvFormat::kInt8, KvFormat::kK8V4}) {
    for (const auto& [heads, head_dim, v_dim] : {std::tuple{5, 48, 16}, {4, 128, 176}, {1, 16, 32}})
      EXPECT_TRUE(is_right(setting(heads, head_dim, v_dim, format)))
          << name_of(format).value_or("") << head_dim;
  }
}

// Small integers make every score exact, and many of them equal.
TEST_P(Latent, IndexerKeepsTheBestAndThenTheEarliest) {
  constexpr std::int64_t kKeys = 150;
  constexpr std::int64_t kDim = 38;
  constexpr std::int64_t kTopk = 20;
  const DType dtype = GetParam().dtype;
  for (const std::int64_t heads : {1, 13, 32, 64}) {
    const Guarded q(dtype, {1, heads, kDim}), weights(dtype, {1, heads});
    const Guarded keys(dtype, {1, kKeys + 9, kDim}), out(DType::kInt32, {1, kTopk});
    std::minstd_rand random(heads);
    const auto fill = [&](const Guarded& array, std::int64_t count) {
      std::vector<int> values(count);
      for (std::int64_t i = 0; i < count; ++i) {
        values[i] = static_cast<int>(random() % 3) - 1;
        put(array.view.data, dtype, i, values[i]);
      }
      return values;
    };
    const auto q_values = fill(q, heads * kDim);
    const auto k_values = fill(keys, kKeys * kDim);
    const auto w_values = fill(weights, heads);

    std::vector<std::pair<int, std::int32_t>> order;
    for (std::int32_t key = 0; key < kKeys; ++key) {
      int score = 0;
      for (std::int64_t head = 0; head < heads; ++head) {
        const auto query = q_values.begin() + (head * kDim);
        score += w_values[head] *
                 std::max(std::inner_product(query, query + kDim, &k_values[key * kDim], 0), 0);
      }
      order.emplace_back(-score, key);
    }
    std::ranges::sort(order);
    std::vector<std::int32_t> expected(kTopk);
    std::transform(order.begin(), order.begin() + kTopk, expected.begin(),
                   [](auto entry) { return entry.second; });
    std::ranges::sort(expected);

    indexer_topk(q.view, weights.view, keys.view, OneQuery(kKeys).batch, out.view);
    const auto* chosen = static_cast<const std::int32_t*>(out.view.data);
    EXPECT_EQ(std::vector(chosen, chosen + kTopk), expected) << heads;
  }
}

// Key h * 24 + 5 is the best of head h, and of the other keys, the later the worse.
TEST_P(Latent, EachHeadOfAnIndexerChoosesItsOwnBlocks) {
  constexpr std::int64_t kKeys = 150;
  constexpr std::int64_t kDim = 38;
  constexpr std::int64_t kHeads = 6;
  const DType dtype = GetParam().dtype;
  const Guarded q(dtype, {1, kHeads, kDim}), keys(dtype, {1, kKeys + 9, kDim});
  const Guarded out(DType::kInt32, {1, kHeads, 3});
  std::vector<std::int32_t> expected;
  for (std::int64_t i = 0; i < kHeads * kDim; ++i)
    put(q.view.data, dtype, i, i % kDim == i / kDim || i % kDim == kDim - 1 ? 1 : 0);
  for (std::int64_t key = 0; key < kKeys; ++key) {
    for (std::int64_t channel = 0; channel < kDim; ++channel) {
      const int value = key == (channel * 24) + 5 ? 200 : 0;
      put(keys.view.data, dtype, (key * kDim) + channel, channel == kDim - 1 ? -key : value);
    }
  }
  for (int head = 0; head < kHeads; ++head)
    expected.insert(expected.end(), {0, std::max(head, 1), 6});

  indexer_topk(q.view, {}, keys.view, OneQuery(kKeys).batch, out.view,
               {.index_block_size = 24, .local_blocks = 1});
  const auto* chosen = static_cast<const std::int32_t*>(out.view.data);
  EXPECT_EQ(std::vector(chosen, chosen + expected.size()), expected);
}

INSTANTIATE_TEST_SUITE_P(DTypes, Latent, each_precision(), testing::PrintToStringParamName());

}  // namespace
}  // namespace octavo::test
