// Turns a fuzzer's bytes into arguments. What is drawn is valid, but for a few twists: each names
// one place, such as a limit, a table or an array's layout, and puts a hostile value there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <type_traits>
#include <vector>

#include "octavo/tensor.h"

namespace octavo::fuzz {

using Shape = std::initializer_list<std::int64_t>;
using Integers = std::vector<std::int64_t>;

class Source {
 public:
  explicit Source(std::span<const std::uint8_t> bytes);

  /// From `low` to `high`, and at most 255 above `low`.
  std::int64_t number(std::int64_t low, std::int64_t high);
  bool one_in(std::int64_t n) { return number(1, n) == 1; }

  template <class T = std::int64_t>
  T pick(std::type_identity_t<std::initializer_list<T>> choices) {
    return choices.begin()[number(0, std::ssize(choices) - 1)];
  }

  template <class Draw>
  auto maybe(const Draw& draw) {
    return one_in(3) ? std::optional(draw()) : std::nullopt;
  }

  // Each call below is a place that a twist may name.

  /// An integer or an enum.
  template <class T>
  T twist(T value) {
    const Twist* twist = next_place();
    return twist != nullptr ? static_cast<T>(twist->of(static_cast<std::int64_t>(value))) : value;
  }
  float twist(float value);

  std::int64_t size(Shape choices) { return twist(pick(choices)); }
  DType dtype() { return twist(pick<DType>({DType::kFloat32, DType::kBFloat16, DType::kFloat16})); }

  /// Garbage, in a heap block that ends where the array does. One that would be large is broadcast.
  MutableView array(DType dtype, Shape shape);
  /// `values` are in row-major order, and garbage follows them.
  MutableView integers(Integers values, Shape shape);
  MutableView integers(const Integers& values) { return integers(values, {std::ssize(values)}); }
  MutableView floats(float value, std::int64_t count);
  /// Garbage at any alignment. In place of a large one comes one that is too small.
  std::span<std::byte> scratch(std::size_t bytes);
  std::byte* zeros(std::size_t bytes);

  /// For memory that a binding has borrowed.
  void tamper(std::span<std::byte> scratch);
  void tamper(const MutableView& table);

 private:
  struct Twist {
    std::int64_t place;
    std::int64_t kind;
    std::int64_t where;

    [[nodiscard]] std::int64_t of(std::int64_t value) const;
  };

  const Twist* next_place();
  void lay_out(MutableView& view);
  std::byte* garbage(std::size_t bytes);

  std::span<const std::uint8_t> bytes_;
  std::mt19937 random_;
  std::vector<Twist> twists_;
  std::int64_t place_ = 0;
  std::vector<std::unique_ptr<std::byte[]>> blocks_;
};

/// `view[i]`, or 0 if that is no integer.
std::int64_t entry(const View& view, std::int64_t i);

}  // namespace octavo::fuzz
