// Each instruction set's conversions and exponential, against their definitions.

#include <gtest/gtest.h>

#include <cfloat>
#include <numeric>
#include <vector>

#include "backends/cpu/dispatch.h"
#include "numbers.h"

namespace octavo::test {
namespace {

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

TEST(Conversion, WidensEvery16BitValue) {
  std::vector<std::uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> wide(bits.size());
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    cpu::kernels_for(dtype).widen(reinterpret_cast<std::byte*>(bits.data()), wide.data(), 1 << 16);
    for (const std::uint16_t b : bits) ASSERT_TRUE(same(wide[b], HalfFormat(dtype).decode(b))) << b;
  }
}

void check_rounding(DType dtype) {
  const HalfFormat format(dtype);
  std::vector<float> values = {NAN, -NAN, INFINITY, -INFINITY, FLT_MAX, 65519.9F, 65520, -0.0F};
  for (int b = 0; b + 1 < format.infinity(); b += 3) {
    const auto tie = static_cast<float>((format.decode(b) + format.decode(b + 1)) / 2);
    values.insert(values.end(),
                  {tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, FLT_MAX)});
  }
  std::vector<std::uint16_t> bits(values.size());
  cpu::kernels_for(dtype).store(values.data(), reinterpret_cast<std::byte*>(bits.data()),
                                static_cast<int>(bits.size()));
  for (std::size_t i = 0; i < bits.size(); ++i) {
    ASSERT_TRUE(same(format.decode(bits[i]), round_to(dtype, values[i]))) << values[i];
  }
}

TEST(Conversion, RoundsBFloat16ToNearestEven) { check_rounding(DType::kBFloat16); }
TEST(Conversion, RoundsFloat16ToNearestEven) { check_rounding(DType::kFloat16); }

TEST(Conversion, WidensEveryFp8Value) {
  const cpu::Kernels& kernels = cpu::kernels_for(DType::kFloat32, KvFormat::kFp8E4M3);
  std::vector<std::uint8_t> bits(256);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> wide(bits.size());
  const auto* row = reinterpret_cast<const std::byte*>(bits.data());
  kernels.wide.stage_values({.at = &row, .offset = 0, .count = 1, .channels = 256}, wide.data(), 0);
  for (const std::uint8_t b : bits)
    ASSERT_TRUE(same(wide[b] * kernels.gain, decode_fp8(b))) << int{b};
}

TEST(Conversion, RoundsFp8ToNearestEvenAndSaturates) {
  std::vector<float> values = {NAN, INFINITY, -INFINITY, 448, 464, 465, -1e9, 1e-20F, -0.0F};
  for (std::uint8_t b = 0; b < 0x7e; ++b) {
    const auto tie = static_cast<float>((decode_fp8(b) + decode_fp8(b + 1)) / 2);
    values.insert(values.end(),
                  {tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, FLT_MAX)});
  }
  std::vector<std::uint8_t> bits(values.size());
  cpu::kernels_for(DType::kFloat32, KvFormat::kFp8E4M3)
      .write_key(reinterpret_cast<std::byte*>(values.data()), 1,
                 reinterpret_cast<std::byte*>(bits.data()), static_cast<int>(bits.size()), 0);
  for (std::size_t i = 0; i < bits.size(); ++i)
    ASSERT_TRUE(same(decode_fp8(bits[i]), round_to(DType::kFloat8E4M3, values[i]))) << values[i];
}

TEST(Conversion, SoftcapIsWithinFourStepsAtEverySize) {
  std::vector<float> scores = {0, NAN, INFINITY, -INFINITY};
  while (scores.size() < 1024)
    scores.push_back(std::pow(-1.05F, static_cast<float>(scores.size()) - 600));
  std::vector<float> capped = scores;
  cpu::kernels_for(DType::kFloat32).cap_scores(capped.data(), 1024, 32);
  EXPECT_TRUE(std::isnan(capped[1]));
  for (std::size_t i = 2; i < scores.size(); ++i) {
    const double exact = 32 * std::tanh(double{scores[i]} / 32);
    ASSERT_NEAR(capped[i], exact, 4 * FLT_EPSILON * std::abs(exact)) << scores[i];
  }
}

TEST(Conversion, SoftmaxWeightsAreWithinThreeSteps) {
  constexpr int kCount = 4096;
  std::vector<float> scores(kCount);
  for (int i = 0; i < kCount; ++i) scores[i] = static_cast<float>(-i) / 1024;
  scores[1] = -INFINITY;
  std::vector<float> weights = scores;
  cpu::SoftmaxState state{};
  cpu::kernels_for(DType::kFloat32).softmax(weights.data(), kCount, 1, state);
  EXPECT_EQ(weights[0], 1);
  for (int i = 0; i < kCount; ++i) {
    const double exact = std::exp(double{scores[i]});
    ASSERT_NEAR(weights[i], exact, 3 * FLT_EPSILON * exact) << scores[i];
  }
}

}  // namespace
}  // namespace octavo::test
