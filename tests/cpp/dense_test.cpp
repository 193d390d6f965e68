// linear and the row-wise operations: their values, and that a row's bits are its own.

#include "ops/dense.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numbers>
#include <random>

#include "arrays.h"
#include "base/access.h"
#include "numbers.h"
#include "schedule/backend.h"

namespace octavo::test {
namespace {

using Dense = testing::TestWithParam<DType>;

struct Threads : Executor {
  explicit Threads(int number) : count(number) {}
  [[nodiscard]] int threads() const override { return count; }
  void run(int workers, const std::function<void(int)>& work) override {
    while (workers-- > 0) work(workers);
  }
  int count;
};

/// Random rows, with NaN between them.
struct Matrix {
  Matrix(DType dtype, std::int64_t rows, std::int64_t columns, double spread = 1)
      : memory(dtype, {rows, columns + 3}), view(memory.view), values(rows * columns) {
    view.shape[1] = columns;
    std::mt19937 random((rows * 1000) + columns);
    std::uniform_real_distribution<double> uniform(-spread, spread);
    for (std::int64_t i = 0; i < rows * columns; ++i)
      set(i / columns, i % columns, uniform(random));
  }

  void set(std::int64_t row, std::int64_t column, double value) {
    put(address(view, row), view.dtype, column, value);
    values[(row * view.shape[1]) + column] = get(address(view, row), view.dtype, column);
  }
  [[nodiscard]] double at(std::int64_t row, std::int64_t column) const {
    return values[(row * view.shape[1]) + column];
  }
  [[nodiscard]] View first_row() const { return {view.data, view.dtype, {view.shape[1]}}; }

  Guarded memory;
  MutableView view;
  std::vector<double> values;
};

View transposed(View view) {
  std::swap(view.shape[0], view.shape[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

double at(const Guarded& array, std::int64_t row, std::int64_t column) {
  return get(address(array.view, row), array.view.dtype, column);
}

/// For the operations that only the decoder calls.
void run(const Operation& operation) {
  const Check check("test");
  backend_of(check).run(Context(check), operation);
}

/// The most that rounding to the dtype changes a value, relative to it.
double half_ulp(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-24 : std::ldexp(1, -1 - HalfFormat(dtype).mantissa);
}

TEST_P(Dense, LinearIsNearFloat64AndARowsBitsAreItsOwn) {
  const DType dtype = GetParam();
  const struct {
    const char* name;
    std::int64_t rows, inputs, outputs;
    bool float_x = false, float_out = false;
  } cases[] = {
      {"no inputs", 2, 0, 5},
      {"one of each", 1, 1, 1},
      {"whole lines and tiles", 6, 64, 96},
      {"ragged everywhere", 11, 77, 53, false, true},
      {"float32 rows", 5, 41, 19, true, true},
      {"inputs in several passes", 7, 2100, 5},
      {"several tasks", 3, 130, 401},
      {"more workers than ranges of outputs", 23, 600, 9},
      {"several blocks of rows, and of outputs", 387, 3, 150},
  };
  for (const auto& [name, rows, inputs, outputs, float_x, float_out] : cases) {
    for (const bool input_major : {false, true}) {
      SCOPED_TRACE(std::string(name) + (input_major ? ", [in, out]" : ""));
      const Matrix x(float_x ? DType::kFloat32 : dtype, rows, inputs), bias(dtype, 1, outputs);
      const Matrix stored(dtype, input_major ? inputs : outputs, input_major ? outputs : inputs);
      const View weight = input_major ? transposed(stored.view) : View(stored.view);
      const Guarded out(float_out ? DType::kFloat32 : dtype, {rows, outputs});
      Threads three(3), one(1);
      const ExecutorScope together(three);
      linear(x.view, weight, bias.first_row(), out.view);

      for (std::int64_t i = 0; i < rows * outputs; ++i) {
        const std::int64_t row = i / outputs, output = i % outputs;
        double sum = bias.at(0, output), size = std::abs(sum);
        for (std::int64_t k = 0; k < inputs; ++k) {
          const double term =
              x.at(row, k) * (input_major ? stored.at(k, output) : stored.at(output, k));
          sum += term;
          size += std::abs(term);
        }
        ASSERT_NEAR(at(out, row, output), sum,
                    (0x1p-22 * size) + (half_ulp(out.view.dtype) * std::abs(sum)) + 0x1p-25);
      }

      const ExecutorScope alone(one);
      for (std::int64_t count = 1; count <= std::min<std::int64_t>(rows, 7); ++count) {
        const Guarded last(out.view.dtype, {count, outputs});
        linear(rows_of(x.view, rows - count, count), weight, bias.first_row(), last.view);
        ASSERT_EQ(bytes_of({last.view}), bytes_of({rows_of(out.view, rows - count, count)}));
      }
    }
  }
}

TEST_P(Dense, NanReachesOnlyItsOwnRowAndOutput) {
  for (const bool input_major : {false, true}) {
    Matrix x(GetParam(), 7, 37), stored(GetParam(), 37, 37);
    x.set(2, 36, NAN);
    stored.set(36, 36, NAN);
    const Guarded out(GetParam(), {7, 37});
    linear(x.view, input_major ? transposed(stored.view) : View(stored.view), {}, out.view);
    for (int i = 0; i < 7 * 37; ++i)
      ASSERT_EQ(std::isnan(at(out, i / 37, i % 37)), i / 37 == 2 || i % 37 == 36) << i;
  }
}

TEST_P(Dense, ActivationsAreNearFloat64WhereverAnElementLies) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const double root = std::sqrt(2 / std::numbers::pi);
  const std::pair<const char*, std::function<double(double)>> functions[] = {
      {"silu", [&](double x) { return x * sigmoid(x); }},
      {"gelu", [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }},
      {"gelu_tanh", [&](double x) { return x * sigmoid(2 * root * x * (1 + (0.044715 * x * x))); }},
      {"sigmoid", sigmoid},
      {"softplus", [](double x) { return std::log1p(std::exp(x)); }},
      {"tanh", [](double x) { return std::tanh(x); }},
  };
  const DType dtype = GetParam();
  constexpr int kCount = 203;
  Matrix x(dtype, 1, kCount, 10);
  const Matrix times(dtype, 1, kCount);
  x.set(0, 1, 0);
  x.set(0, 2, 1e-3);
  for (const auto& [name, function] : functions) {
    SCOPED_TRACE(name);
    const Guarded out(dtype, {1, kCount}), gated(dtype, {1, kCount}), alone(dtype, {1, 1});
    detail::activate(x.view, name, out.view);
    run(Activate{x.view, detail::nonlinearity_named(Check("test"), name), times.view, gated.view});
    for (int i = 0; i < kCount; ++i) {
      const double expected = function(x.at(0, i));
      ASSERT_NEAR(at(out, 0, i), expected,
                  ((5e-7 + half_ulp(dtype)) * std::abs(expected)) + 0x1p-24)
          << x.at(0, i);
      ASSERT_EQ(at(gated, 0, i), round_to(dtype, at(out, 0, i) * times.at(0, i)));
      detail::activate({address(x.view, 0, i), dtype, {1, 1}}, name, alone.view);
      ASSERT_EQ(at(alone, 0, 0), at(out, 0, i));
    }
  }
}

TEST_P(Dense, RmsNormIsNearFloat64) {
  const DType dtype = GetParam();
  for (const std::int64_t channels : {1, 64, 1031}) {
    const Matrix x(dtype, 3, channels), weight(dtype, 1, channels);
    const Guarded plain(dtype, {3, channels}), llama(dtype, {3, channels}),
        gemma(dtype, {3, channels});
    Matrix ones(dtype, 1, channels);
    for (int i = 0; i < channels; ++i) ones.set(0, i, 1);
    detail::rms_norm(x.view, ones.first_row(), 0.01F, NormWeight::kFactor, plain.view);
    detail::rms_norm(x.view, weight.first_row(), 0.01F, NormWeight::kFactor, llama.view);
    detail::rms_norm(x.view, weight.first_row(), 0.01F, NormWeight::kUnitOffset, gemma.view);
    for (int row = 0; row < 3; ++row) {
      double squares = 0;
      for (int i = 0; i < channels; ++i) squares += x.at(row, i) * x.at(row, i);
      for (int i = 0; i < channels; ++i) {
        const double expected = x.at(row, i) / std::sqrt((squares / channels) + 0.01);
        const double bound = ((4e-7 + half_ulp(dtype)) * std::abs(expected)) + 0x1p-25;
        ASSERT_NEAR(at(plain, row, i), expected, bound);
        ASSERT_EQ(at(llama, row, i), round_to(dtype, at(plain, row, i) * weight.at(0, i)));
        ASSERT_NEAR(at(gemma, row, i), expected * (1 + weight.at(0, i)), 2 * bound);
      }
    }
  }
}

TEST_P(Dense, RotationAndAdditionRoundEachProductAndSum) {
  const DType dtype = GetParam();
  for (const std::int64_t channels : {2, 24, 64, 70}) {
    const Matrix x(dtype, 3, channels, 4), cos(dtype, 3, channels), sin(dtype, 3, channels, 0.5);
    run(Rotate{with_head_axis(x.view), cos.view, sin.view});
    run(AddRows{cos.view, x.view});
    for (int row = 0; row < 3; ++row) {
      for (std::int64_t i = 0, half = channels / 2; i < channels; ++i) {
        const double other = i < half ? -x.at(row, i + half) : x.at(row, i - half);
        const double rotated = round_to(dtype, round_to(dtype, x.at(row, i) * cos.at(row, i)) +
                                                   round_to(dtype, other * sin.at(row, i)));
        ASSERT_EQ(get(address(x.view, row), dtype, i), round_to(dtype, rotated + cos.at(row, i)));
      }
    }
  }
}

TEST_P(Dense, LogSoftmaxIsNearFloat64AndKeepsMinusInfinityAndNan) {
  for (const std::int64_t channels : {2, 64, 1031}) {
    Matrix x(GetParam(), 3, channels, 8);
    for (int i = 0; i < channels; ++i) x.set(0, i, x.at(0, i) - 200);
    x.set(1, 0, -INFINITY);
    x.set(2, channels - 1, NAN);
    const Guarded out(DType::kFloat32, {3, channels});
    detail::log_softmax(x.view, out.view);
    for (int row = 0; row < 2; ++row) {
      double sum = 0;
      for (int i = 0; i < channels; ++i) sum += std::exp(x.at(row, i));
      for (int i = 1; i < channels; ++i)
        ASSERT_NEAR(at(out, row, i), x.at(row, i) - std::log(sum), 3e-6);
    }
    EXPECT_EQ(at(out, 1, 0), -INFINITY);
    for (int i = 0; i < channels; ++i) ASSERT_TRUE(std::isnan(at(out, 2, i)));
  }
}

INSTANTIATE_TEST_SUITE_P(DTypes, Dense, each_dtype(), name_of_dtype);

}  // namespace
}  // namespace octavo::test
