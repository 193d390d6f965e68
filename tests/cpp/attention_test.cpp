// The kernels against the reference. These are small enough to run under an emulator.

#include <gtest/gtest.h>

#include <cmath>

#include "scenario.h"

namespace octavo::test {
namespace {

class Attention : public testing::TestWithParam<Precision> {
 protected:
  static Setting setting(std::vector<Seq> seqs) {
    Setting result{.seqs = std::move(seqs), .float_out = GetParam().float_out};
    result.spec.dtype = GetParam().dtype;
    return result;
  }
};

TEST_P(Attention, EdgesOfTheBatch) {
  const struct {
    const char* name;
    std::vector<Seq> seqs;
  } cases[] = {
      {"one key", {{1, 1}}},
      {"last page has one row", {{1, 17}}},
      {"verify crosses a page", {{4, 18}}},
      {"padding with wild lengths between two", {{1, 33}, {0, -7}, {0, 1 << 30}, {9, 9}}},
      {"no live sequence", {{0, 5}}},
      {"no keys", {{2, 0}, {1, 3}, {30, 0, false}}},
      {"more queries than keys", {{5, 2}, {40, 9}, {3, 1, false}}},
      {"prefill over a context", {{37, 110}}},
      {"bidirectional", {{3, 70, false}, {29, 67, false}}},
      {"several tiles of rows", {{260, 260}}},
      {"several segments", {{1, 700}, {3, 530}, {25, 1040}}},
  };
  for (const auto& [name, seqs] : cases) {
    EXPECT_TRUE(is_right(setting(seqs))) << name;
  }
}

TEST_P(Attention, EveryHeightOfPanel) {
  for (std::int32_t rows = 1; rows <= 97; rows += rows < 50 ? 1 : 7) {
    Setting s = setting({{rows, rows + 19}});
    s.spec.q_heads = s.spec.kv_heads = 1;
    s.spec.head_dim = 24;
    EXPECT_TRUE(is_right(s)) << rows << " rows";
  }
}

TEST_P(Attention, HeadSizes) {
  const std::pair<int, int> sizes[] = {{8, 8},     {16, 40},   {72, 72},   {80, 56},   {96, 104},
                                       {128, 120}, {192, 128}, {136, 256}, {576, 512}, {8, 576}};
  for (const auto& [head_dim, v_dim] : sizes) {
    Setting s = setting({{1, 21}, {2, 19}, {3, 5}, {4, 35}, {53, 53}});
    s.spec.q_heads = s.spec.kv_heads = 1;
    s.spec.head_dim = head_dim;
    s.spec.v_head_dim = v_dim;
    EXPECT_TRUE(is_right(s)) << head_dim << " and " << v_dim;
  }
}

TEST_P(Attention, GroupSizes) {
  const std::pair<int, int> heads[] = {{40, 40}, {9, 3},  {10, 2}, {14, 2},
                                       {16, 1},  {71, 1}, {500, 1}};
  for (const auto& [q_heads, kv_heads] : heads) {
    Setting s = setting({{1, 20}, {3, 11}});
    s.spec.q_heads = q_heads;
    s.spec.kv_heads = kv_heads;
    s.spec.head_dim = 16;
    EXPECT_TRUE(is_right(s)) << q_heads << "/" << kv_heads;
  }
}

TEST_P(Attention, Fp8CachesAtEveryHeightAndWidth) {
  for (const auto& [head_dim, v_dim] : {std::pair{8, 24}, {72, 40}, {128, 136}}) {
    Setting s = setting({{1, 70}, {2, 19}, {3, 5}, {4, 35}, {53, 53}});
    s.spec = {.q_heads = 1,
              .kv_heads = 1,
              .head_dim = head_dim,
              .v_head_dim = v_dim,
              .block_size = 16,
              .dtype = GetParam().dtype,
              .kv_format = KvFormat::kFp8E4M3};
    EXPECT_TRUE(is_right(s)) << head_dim << " and " << v_dim;
  }
}

TEST_P(Attention, SoftcapAlibiAndAWindow) {
  for (const float softcap : {0.1F, 2.0F, 50.0F}) {
    Setting s = setting({{1, 150}, {2, 19}, {3, 90, false}, {9, 35}, {53, 70}});
    s.spec.q_heads = 2;
    s.spec.head_dim = 32;
    s.spec.variant = {.window = {.left = 40}, .softcap = softcap};
    s.alibi = true;
    EXPECT_TRUE(is_right(s)) << softcap;
  }
}

TEST_P(Attention, ANanReachesOnlyTheQueriesThatSeeIt) {
  for (const std::int32_t length : {4, 60}) {
    Scenario scenario(setting({{length, length + 3}, {2, 9}}));
    scenario.spoil_value(length / 2);
    scenario.run();
    for (std::int32_t token = 0; token < length + 2; ++token) {
      EXPECT_EQ(std::isnan(scenario.output(token)), token >= length / 2 && token < length) << token;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(DTypes, Attention, each_precision(), testing::PrintToStringParamName());

}  // namespace
}  // namespace octavo::test
