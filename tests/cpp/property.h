// Seeded random cases. OCTAVO_TEST_SEEDS is `count` or `first:end`, as in the Python tests.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <type_traits>

#include "octavo/executor.h"
#include "octavo/tensor.h"

namespace octavo::test {

/// The same numbers with any standard library, and cheap enough to seed for each row of an array.
class Random {
 public:
  Random(std::initializer_list<std::int64_t> seeds) {
    for (const std::int64_t seed : seeds) state_ = bits() + static_cast<std::uint64_t>(seed);
  }

  /// SplitMix64.
  std::uint64_t bits() {
    std::uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  /// From `low` to `high`, both included.
  std::int32_t number(std::int64_t low, std::int64_t high) {
    const auto count = static_cast<std::uint64_t>(high - low + 1);
    return static_cast<std::int32_t>(low + static_cast<std::int64_t>((bits() >> 32) * count >> 32));
  }
  /// From 1 to `2 ** levels`, with about as many cases for each power of two.
  std::int32_t magnitude(int levels) { return number(1, 1 << number(0, levels)); }
  bool one_in(std::int64_t n) { return number(1, n) == 1; }
  float between(float low, float high) {
    return low + ((high - low) * 0x1p-24F * static_cast<float>(bits() >> 40));
  }

  template <class T = std::int32_t>
  T pick(std::type_identity_t<std::initializer_list<T>> choices) {
    return choices.begin()[number(0, std::ssize(choices) - 1)];
  }
  DType dtype() { return pick<DType>({DType::kFloat32, DType::kBFloat16, DType::kFloat16}); }

 private:
  std::uint64_t state_ = 0;
};

/// Calls `check` for each seed, by default those below `count`, and prints how many cases it ran.
/// It stops at the first case that fails, throws or crashes, and names its seed.
void for_each_seed(std::int64_t count, const std::function<void(Random&)>& check);

/// Counts the cases of the running property that met a condition, and prints that with their total.
/// In a run of the default length or more, the property fails if no case met it.
void tally(const char* condition, bool is_met);

/// The least that a pool may do: its workers run one after another, and backwards.
struct InTurn : Executor {
  explicit InTurn(std::int64_t workers) : count(static_cast<int>(workers)) {}

  [[nodiscard]] int threads() const override { return count; }
  void run(int workers, const std::function<void(int)>& work) override {
    most_workers = std::max(most_workers, workers);
    while (workers-- > 0) work(workers);
  }

  int count;
  int most_workers = 0;
};

/// While it lives, steps are scheduled for `count` threads. In most cases those take turns, so that
/// a property needs one core; in the others they are OpenMP's.
class Threads {
 public:
  Threads(Random& random, std::int64_t count);

 private:
  InTurn pool_;
  std::optional<ExecutorScope> scope_;
};

}  // namespace octavo::test
