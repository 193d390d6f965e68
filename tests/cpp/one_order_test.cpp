// A token's bits depend only on its context, on every instruction set and on the models of them.

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "arrays.h"
#include "base/access.h"
#include "numbers.h"
#include "scenario.h"

namespace octavo::test {
namespace {

void fill(const Guarded& array, std::minstd_rand& random) {
  std::uniform_real_distribution<float> uniform(-2, 2);
  const auto count = std::ssize(array.bytes()) / dtype_size(array.view.dtype);
  for (std::int64_t i = 0; i < count; ++i)
    put(array.view.data, array.view.dtype, i, uniform(random));
}

// One request on one page, whose last kTokens tokens have queries.
struct Sample {
  static constexpr std::int64_t kTokens = 12;
  static constexpr std::int64_t kHeads = 4;

  Sample(Precision types, std::int64_t dim, std::int64_t length, KvFormat format = KvFormat::kPlain)
      : precision(types),
        spec{.head_dim = dim, .dtype = types.dtype, .kv_format = format},
        keys(length),
        q(types.dtype, {kTokens, kHeads, dim}),
        k(types.dtype, {1, length, 1, dim}),
        v(types.dtype, {1, length, 1, dim}) {
    std::minstd_rand random(1);
    for (const Guarded* array : {&q, &k, &v}) fill(*array, random);
  }

  // The bytes of head 0 of a token, from a step of `count` tokens from `first` on. With `padding`,
  // the keys start that much later in their page.
  [[nodiscard]] std::vector<std::byte> bits(std::int64_t token, std::int64_t first,
                                            std::int64_t count, std::int64_t heads,
                                            std::int64_t padding = 0) const {
    const std::int64_t dim = q.view.shape[2];
    const Guarded out(precision.float_out ? DType::kFloat32 : precision.dtype, {count, heads, dim});
    const Guarded lse(DType::kFloat32, {count, heads});
    const Guarded k_cache(spec.cache_dtype(), {1, padding + keys, 1, spec.row_size()});
    const Guarded v_cache(spec.cache_dtype(), {1, padding + keys, 1, spec.v_row_size()});
    if (spec.kv_format == KvFormat::kPlain) {
      std::ranges::copy_backward(k.bytes(), k_cache.bytes().end());
      std::ranges::copy_backward(v.bytes(), v_cache.bytes().end());
    } else {
      Integers slots(keys);
      std::iota(slots.begin(), slots.end(), padding);
      append_kv(View(k.view.data, spec.dtype, {keys, 1, dim}),
                View(v.view.data, spec.dtype, {keys, 1, dim}), k_cache.view, v_cache.view,
                view_of(slots), {}, spec.kv_format);
    }
    MutableView queries = rows_of(q.view, first, count);
    queries.shape[1] = heads;
    const Integers query_lens{count}, kv_lens{padding + keys - kTokens + first + count},
        starts{padding}, page{0};
    const Batch batch{.query_lens = view_of(query_lens),
                      .kv_lens = view_of(kv_lens),
                      .block_table = View(page.data(), DType::kInt64, {1, 1}),
                      .kv_starts = view_of(starts)};
    if (is_latent) {
      MlaOptions options{.scale = 0.2F};
      options.lse = lse.view;
      mla_attention(queries, only_head(k_cache.view), batch, out.view, options);
    } else {
      attention(queries, k_cache.view, v_cache.view, batch, out.view, {.lse = lse.view}, variant,
                spec.kv_format);
    }
    const auto* row = address(out.view, token - first, 0);
    const auto* total = address(lse.view, token - first, 0);
    std::vector<std::byte> bytes(row, row + (dim * dtype_size(out.view.dtype)));
    bytes.insert(bytes.end(), total, total + sizeof(float));
    return bytes;
  }

  // A wide panel against narrow ones of each width.
  void expect_one_result(std::int64_t token) const {
    const std::vector<std::byte> prefill = bits(token, 0, kTokens, kHeads);
    for (const std::int64_t heads : {1, 2, 4})
      EXPECT_EQ(bits(token, token, 1, heads), prefill) << heads;
    EXPECT_EQ(bits(token, token - 2, 5, 1, /*padding=*/37), prefill);
  }

  Precision precision;
  AttentionSpec spec;
  std::int64_t keys;
  Guarded q, k, v;
  Variant variant;
  bool is_latent = false;
};

using OneOrder = testing::TestWithParam<Precision>;

TEST_P(OneOrder, AtEveryKindOfWidth) {
  for (const std::int64_t dim : {8, 24, 200}) {
    Sample(GetParam(), dim, 70).expect_one_result(5);
    Sample(GetParam(), dim, 70, KvFormat::kFp8E4M3).expect_one_result(5);
  }
  for (const KvFormat format : {KvFormat::kNvfp4, KvFormat::kInt8, KvFormat::kK8V4})
    Sample(GetParam(), 80, 70, format).expect_one_result(5);
  for (const std::int64_t dim : {2, 22, 78}) {
    Sample latent(GetParam(), dim, 70);
    latent.is_latent = true;
    latent.expect_one_result(5);
  }
}

TEST_P(OneOrder, UnderAWindowBesideKeysThatAreNotFinite) {
  for (const auto& [token, format] :
       {std::pair{5, KvFormat::kPlain}, {6, KvFormat::kPlain}, {5, KvFormat::kK8V4}}) {
    Sample context(GetParam(), 32, 600, format);
    context.variant.window.left = 200;
    const std::int64_t position = context.keys - Sample::kTokens + token;
    for (const std::int64_t hidden : {position - 201, position + 1}) {
      put(address(context.k.view, 0, hidden), GetParam().dtype, 3, NAN);
      put(address(context.v.view, 0, hidden), GetParam().dtype, 3, INFINITY);
    }
    context.expect_one_result(token);
  }
}

// Six heads of 96 make slabs of 16 keys, or of 32 in FP8. The last slab has an odd number of keys.
TEST_P(OneOrder, InTheSlabsOfTokenMajorPages) {
  for (const auto& [group, format] : {std::pair{1, KvFormat::kPlain},
                                      {2, KvFormat::kFp8E4M3},
                                      {3, KvFormat::kInt8},
                                      {7, KvFormat::kPlain}}) {
    Setting setting{.spec = {.q_heads = 6 * group,
                             .kv_heads = 6,
                             .head_dim = 96,
                             .block_size = 16,
                             .dtype = GetParam().dtype,
                             .kv_format = format},
                    .seqs = {{.query_len = 1, .kv_len = 103}},
                    .float_out = GetParam().float_out,
                    .threads = 1};
    Scenario token_major(setting);
    setting.head_major = true;
    Scenario head_major(setting);
    token_major.run();
    head_major.run();
    EXPECT_EQ(token_major.bits(0, 0, 1, group), head_major.bits(0, 0, 1, group)) << group;
  }
}

// Two huge values cancel, and what is left of the others depends on the order of each pair of keys.
TEST(OneOrderOfPairs, WhereAWindowStartsOnAnOddKey) {
  for (const std::int64_t token : {5, 6}) {
    Sample sample({DType::kBFloat16, false}, 32, 600);
    sample.variant.window.left = 200;
    std::ranges::fill(sample.q.bytes(), std::byte{0});
    for (std::int64_t channel = 0; channel < 32; ++channel) {
      put(address(sample.v.view, 0, 400), DType::kBFloat16, channel, 0x1p28);
      put(address(sample.v.view, 0, 411), DType::kBFloat16, channel, -0x1p28);
    }
    sample.expect_one_result(token);
  }
}

INSTANTIATE_TEST_SUITE_P(DTypes, OneOrder, each_precision(), testing::PrintToStringParamName());

}  // namespace
}  // namespace octavo::test
