// Compiled once for each width of vector, under the rule at the top of kernel_set.cpp.

#include "backends/cpu/kernels/activations.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/rowwise_kernels.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

/// Calls `body(i, left)` for each vector of a row. `left` is kLanes, except for a partial vector.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int count, const Body& body) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

template <class T>
Vec load_at(const std::byte* row, int i, int left) {
  return load_up_to(reinterpret_cast<const T*>(row) + i, left);
}

template <class T>
void store_at(Vec v, std::byte* row, int i, int left) {
  store_up_to(v, reinterpret_cast<T*>(row) + i, left);
}

template <class T>
Vec rounded(Vec v) {
  T stored[kLanes];
  store(v, stored);
  return load(stored);
}

/// The sum of all lanes of `term(i, left)` over a row. Short chains keep a long row's error small.
template <class Term>
[[gnu::always_inline]] inline float sum_over(int count, const Term& term) {
  constexpr int kChain = 32 * kLanes;
  Vec sums[kLanes] = {};
  for (int first = 0; first < count; first += kChain) {
    Vec chain = splat(0);
    for_each_vector(count - first < kChain ? count - first : kChain,
                    [&](int i, int left) { chain += term(first + i, left); });
    sums[0] += chain;
  }
  return lane_sums(sums)[0];
}

template <class T>
[[gnu::flatten]] void rms_norm(const std::byte* x, const std::byte* weight, float eps,
                               NormWeight kind, std::byte* out, int count) {
  const float squares = sum_over(count, [&](int i, int left) {
    const Vec v = load_at<T>(x, i, left);
    return v * v;
  });
  const Vec scale = splat(1 / __builtin_sqrtf((squares / static_cast<float>(count)) + eps));
  for_each_vector(count, [&](int i, int left) {
    const Vec v = load_at<T>(x, i, left) * scale;
    const Vec w = load_at<T>(weight, i, left);
    store_at<T>(kind == NormWeight::kFactor ? rounded<T>(v) * w : v * (splat(1) + w), out, i, left);
  });
}

template <class T, Vec (*kFunction)(Vec)>
[[gnu::flatten]] void activate(const std::byte* x, const std::byte* times, std::byte* out,
                               int count) {
  for_each_vector(count, [&](int i, int left) {
    const Vec v = kFunction(load_at<T>(x, i, left));
    store_at<T>(times != nullptr ? rounded<T>(v) * load_at<T>(times, i, left) : v, out, i, left);
  });
}

template <class T>
void activate(const std::byte* x, Nonlinearity function, const std::byte* times, std::byte* out,
              int count) {
  switch (function) {
    case Nonlinearity::kSilu:
      return activate<T, silu>(x, times, out, count);
    case Nonlinearity::kGelu:
      return activate<T, gelu>(x, times, out, count);
    case Nonlinearity::kGeluTanh:
      return activate<T, gelu_tanh>(x, times, out, count);
    case Nonlinearity::kSigmoid:
      return activate<T, sigmoid>(x, times, out, count);
    case Nonlinearity::kSoftplus:
      return activate<T, softplus>(x, times, out, count);
    case Nonlinearity::kTanh:
      return activate<T, tanh>(x, times, out, count);
  }
}

template <class T>
[[gnu::flatten]] void rotate(std::byte* x, const std::byte* cos, const std::byte* sin, int count) {
  const int half = count / 2;
  for_each_vector(half, [&](int i, int left) {
    const auto put = [&](int at, Vec own, Vec other) {
      store_at<T>(rounded<T>(own * load_at<T>(cos, at, left)) +
                      rounded<T>(other * load_at<T>(sin, at, left)),
                  x, at, left);
    };
    const Vec low = load_at<T>(x, i, left);
    const Vec high = load_at<T>(x, half + i, left);
    put(i, low, -high);
    put(half + i, high, low);
  });
}

template <class T>
[[gnu::flatten]] void add(const std::byte* from, std::byte* to, int count) {
  for_each_vector(count, [&](int i, int left) {
    store_at<T>(load_at<T>(to, i, left) + load_at<T>(from, i, left), to, i, left);
  });
}

/// As `load_at`, with -infinity past the row's end.
template <class T>
Vec load_logits(const std::byte* row, int i, int left) {
  Vec v = load_at<T>(row, i, left);
  for (int lane = left; lane < kLanes; ++lane) v[lane] = -__builtin_inff();
  return v;
}

inline float largest_lane(Vec v) {
  float top = v[0];
  for (int lane = 1; lane < kLanes; ++lane) top = v[lane] > top ? v[lane] : top;
  return top;
}

template <class T>
[[gnu::flatten]] void log_softmax(const std::byte* x, float* out, int count) {
  const auto logits = [&](int i, int left) { return load_logits<T>(x, i, left); };
  Vec tops = splat(-__builtin_inff());
  for_each_vector(count, [&](int i, int left) { tops = max(tops, logits(i, left)); });
  const float top = largest_lane(tops);
  const float log_sum = __builtin_logf(
      sum_over(count, [&](int i, int left) { return exp(logits(i, left) - splat(top)); }));
  for_each_vector(count, [&](int i, int left) {
    store_up_to((load_at<T>(x, i, left) - splat(top)) - splat(log_sum), out + i, left);
  });
}

/// Finds the first block that holds the largest element, and then the element.
template <class T>
[[gnu::flatten]] int argmax(const std::byte* x, int count) {
  constexpr int kBlock = 32 * kLanes;
  float top = -__builtin_inff();
  int found = -1;
  Vec zeros = splat(0);  // An element that is NaN or +infinity makes its lane NaN.
  for (int first = 0; first < count; first += kBlock) {
    Vec tops = splat(top);
    for_each_vector(count - first < kBlock ? count - first : kBlock, [&](int i, int left) {
      const Vec v = load_logits<T>(x, first + i, left);
      tops = max(tops, v);
      zeros = fma(max(splat(0), v), splat(0), zeros);
    });
    if (const float largest = largest_lane(tops); largest > top) {
      top = largest;
      found = first;
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) found = zeros[lane] == 0 ? found : -1;
  while (found >= 0 && load_at<T>(x, found, 1)[0] != top) ++found;
  return found;
}

template <class T>
[[gnu::flatten]] void weights(const std::byte* x, int top, float scale, float* out, int count) {
  const Vec largest = splat(load_at<T>(x, top, 1)[0]);
  for_each_vector(count, [&](int i, int left) {
    store_up_to(exp((load_logits<T>(x, i, left) - largest) * splat(scale)), out + i, left);
  });
}

template <class T>
constexpr RowKernels kRowKernels = {
    .rms_norm = rms_norm<T>,
    .activate = activate<T>,
    .rotate = rotate<T>,
    .add = add<T>,
    .log_softmax = log_softmax<T>,
    .argmax = argmax<T>,
    .weights = weights<T>,
};

}  // namespace

extern constinit const RowwiseKernels kRowwise = {
    {kRowKernels<float>, kRowKernels<BFloat16>, kRowKernels<Float16>}};

}  // namespace octavo::cpu::OCTAVO_TARGET
