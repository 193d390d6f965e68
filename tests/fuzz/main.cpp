// The libFuzzer target: whatever its arguments, a call gives a result or std::invalid_argument.

#include <omp.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "octavo/runtime.h"
#include "operations.h"

namespace octavo::fuzz {
namespace {

struct Operation {
  const char* name;
  bool (*call)(Source&);
  std::int64_t inputs = 0;
  std::int64_t computed = 0;
};

Operation operations[] = {{"attention", attention}, {"mla", mla},
                          {"indexer", indexer},     {"append", append},
                          {"merge", merge},         {"gated_delta", gated_delta},
                          {"mamba2", mamba2},       {"convolution", convolution},
                          {"linear", linear},       {"rowwise", rowwise},
                          {"pool", pool},           {"shared_prefixes", shared_prefixes}};

// A run in which the checks refuse nearly all inputs has shown nothing about the kernels.
void report() {
  constexpr std::int64_t kFewestRuns = 1000;
  constexpr std::int64_t kOneIn = 20;
  std::int64_t runs = 0;
  bool starved = false;
  for (const auto& [name, call, inputs, computed] : operations) {
    std::fprintf(stderr, "%s: %" PRId64 " of %" PRId64 " inputs reached the kernels\n", name,
                 computed, inputs);
    runs += inputs;
    starved = starved || computed * kOneIn <= inputs;
  }
  if (runs < kFewestRuns || !starved) return;
  std::fprintf(stderr, "FAILED: each operation needs more than 1 in %" PRId64 "\n", kOneIn);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

Queries::Queries(Source& source, bool to_share)
    : in_c(!to_share && source.one_in(4)),
      lens(to_share ? source.number(2, kMaxSeqs) : source.pick({1, 1, 1, 2, 2, 3, kMaxSeqs, 0})) {
  for (std::int64_t& len : lens) {
    len = source.one_in(32) ? 260 : source.pick({1, 1, 1, 0, 2, 3, 5, 17, 33, 66});
    if (to_share) len = std::min<std::int64_t>(len, 3);
    tokens += len;
  }
  rows = tokens + source.pick({0, 0, 2});
  batch.query_lens = source.integers(lens);
  if (in_c) return;  // C has no num_seqs.
  batch.num_seqs = source.maybe([&] { return source.twist(source.number(0, std::ssize(lens))); });
}

std::variant<bool, View> Queries::flags(Source& source) const {
  if (!source.one_in(3)) return !source.one_in(4);
  return per_seq(source, [&](auto) { return source.number(0, 1); });
}

}  // namespace octavo::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  // Steps are scheduled for several threads, but one takes all tasks, so that an input repeats.
  octavo::set_num_threads(3);
  omp_set_max_active_levels(0);
  return std::atexit(octavo::fuzz::report);
}

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* bytes, std::size_t size, std::size_t most);

// Every other input is only a new seed, so that even a short run meets many unrelated cases.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* bytes, std::size_t size,
                                               std::size_t most, unsigned seed) {
  if (seed % 2 == 0 || most < sizeof seed) return LLVMFuzzerMutate(bytes, size, most);
  std::memcpy(bytes, &seed, sizeof seed);
  return sizeof seed;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using octavo::fuzz::operations;
  octavo::fuzz::Source source({bytes, size});
  // Attention and MLA take the most metadata.
  auto& operation =
      operations[source.pick({0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 11})];
  ++operation.inputs;
  try {
    operation.computed += operation.call(source) ? 1 : 0;
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer.
  }
  return 0;
}
