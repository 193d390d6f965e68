#include "backends/cpu/checksum.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "backends/cpu/workers.h"

namespace octavo::cpu {
namespace {

constexpr std::int64_t kLineBytes = 64;
constexpr std::int64_t kPairsInLine = kLineBytes / 16;
constexpr std::int64_t kTaskLines = 16 << 10;

// Every `step`th line of `bytes`. Lines are numbered through all arrays, and these start at
// `first`.
struct Lines {
  Bytes bytes;
  std::int64_t step;
  std::int64_t first;
};

std::uint64_t hash_line(const std::byte* line, std::int64_t number) {
  std::uint64_t sum = 0;
  for (std::int64_t pair = 0; pair < kPairsInLine; ++pair) {
    std::uint64_t words[2];
    std::memcpy(words, line + (pair * sizeof(words)), sizeof(words));
    sum += hash_at((number * kPairsInLine) + pair, words[0], words[1]);
  }
  return sum;
}

std::uint64_t hash_lines(const Lines& lines) {
  const std::int64_t whole = std::ssize(lines.bytes) / kLineBytes;
  std::byte rest[kLineBytes] = {};
  std::ranges::copy(lines.bytes.subspan(whole * kLineBytes), rest);
  if (lines.step > 1) {  // The processor's own prefetchers do not follow such long steps.
    for (std::int64_t line = 0; line < whole; line += lines.step) {
      __builtin_prefetch(&lines.bytes[line * kLineBytes]);
    }
  }
  std::uint64_t sum = hash_line(rest, lines.first + whole);
  for (std::int64_t line = 0; line < whole; line += lines.step) {
    sum += hash_line(&lines.bytes[line * kLineBytes], lines.first + line);
  }
  return sum;
}

}  // namespace

std::uint64_t checksum(std::span<const Bytes> arrays, std::int64_t most_bytes) {
  std::vector<Lines> tasks;
  for (std::int64_t first = 0; Bytes bytes : arrays) {
    // An odd step does not stay in the same few columns of a matrix.
    const std::int64_t step = (std::ssize(bytes) / std::max(most_bytes, kLineBytes)) | 1;
    while (!bytes.empty()) {
      const std::int64_t size = std::min(std::ssize(bytes), kTaskLines * step * kLineBytes);
      tasks.push_back({.bytes = bytes.first(size), .step = step, .first = first});
      bytes = bytes.subspan(size);
      first += (size / kLineBytes) + 1;
    }
  }
  std::atomic<std::uint64_t> sum = 0;
  Workers(Context(Check("checksum"))).for_each(std::ssize(tasks), [&](std::int64_t task, int) {
    sum.fetch_add(hash_lines(tasks[task]), std::memory_order_relaxed);
  });
  return sum;
}

}  // namespace octavo::cpu
