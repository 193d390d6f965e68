#include "property.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "octavo/runtime.h"

namespace octavo::test {
namespace {

std::string how_to_repeat;
std::map<std::string_view, std::int64_t> tallies;

std::pair<std::int64_t, std::int64_t> seeds(std::int64_t count) {
  const char* const variable = std::getenv("OCTAVO_TEST_SEEDS");  // NOLINT(concurrency-mt-unsafe)
  if (variable == nullptr) return {0, count};
  const std::string text = variable;
  const std::size_t colon = text.find(':');
  if (colon == std::string::npos) return {0, std::stoll(text)};
  return {std::stoll(text), std::stoll(text.substr(colon + 1))};
}

// Names the seed, and leaves the crash to whichever handler it had, such as a sanitizer's.
template <int kSignal>
void name_seed_on() {
  static struct sigaction usual;
  struct sigaction own{};
  own.sa_handler = [](int) {
    [[maybe_unused]] const auto sent = write(2, how_to_repeat.data(), how_to_repeat.size());
    sigaction(kSignal, &usual, nullptr);
  };
  [[maybe_unused]] static const int kStatus = sigaction(kSignal, &own, &usual);
}

}  // namespace

void for_each_seed(std::int64_t count, const std::function<void(Random&)>& check) {
  name_seed_on<SIGSEGV>();
  name_seed_on<SIGABRT>();
  name_seed_on<SIGFPE>();
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = std::string(test.test_suite_name()) + '.' + test.name();
  const auto [first, end] = seeds(count);
  tallies.clear();
  for (std::int64_t seed = first; seed < end; ++seed) {
    how_to_repeat = "To repeat this case of " + name +
                    ": OCTAVO_TEST_SEEDS=" + std::to_string(seed) + ':' + std::to_string(seed + 1) +
                    '\n';
    Random random{seed, std::ssize(name)};
    EXPECT_NO_THROW(check(random));
    ASSERT_FALSE(testing::Test::HasFailure()) << std::exchange(how_to_repeat, {});
  }
  how_to_repeat.clear();
  std::cout << name << ": " << end - first << " cases passed";
  for (const auto& [condition, cases] : tallies) {
    std::cout << "; " << cases << ' ' << condition;
    EXPECT_TRUE(cases > 0 || end - first < count) << "no case " << condition;
  }
  std::cout << '\n';
}

void tally(const char* condition, bool is_met) { tallies[condition] += is_met ? 1 : 0; }

Threads::Threads(Random& random, std::int64_t count) : pool_(count) {
  set_num_threads(count);
  if (!random.one_in(16)) scope_.emplace(pool_);
}

}  // namespace octavo::test
