#include "backends/cpu/sampling.h"

#include <algorithm>
#include <cfloat>
#include <memory>
#include <numeric>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/workers.h"
#include "base/access.h"

namespace octavo::cpu {
namespace {

struct Candidate {
  float weight;
  int token;
};

bool is_likelier(Candidate a, Candidate b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

// std::reduce may add in any order, but takes the same one for the same count.
double mass_of(std::span<const float> weights) {
  return std::transform_reduce(weights.begin(), weights.end(), 0.0, std::plus(),
                               [](float weight) -> double { return weight; });
}

// The last token to be kept if candidates are taken, likeliest first, until they have `mass`.
// Halving the range by a partial sort takes linear time.
Candidate last_within(std::span<Candidate> candidates, double mass) {
  while (candidates.size() > 1) {
    const std::size_t half = candidates.size() / 2;
    std::ranges::nth_element(candidates, candidates.begin() + half, is_likelier);
    double likelier = 0;
    for (const Candidate candidate : candidates.first(half)) likelier += candidate.weight;
    if (likelier >= mass) {
      candidates = candidates.first(half);
    } else {
      candidates = candidates.subspan(half);
      mass -= likelier;
    }
  }
  return candidates.front();
}

// Sets all but the likeliest weights of share `top_p` to 0. `candidates` has room for all.
void keep_top_p(std::span<float> weights, double top_p, Candidate* candidates) {
  const double total = mass_of(weights);
  // Together, the weights below this have under half of the mass that is cut.
  const auto least = static_cast<float>((1 - top_p) * total / (2.0 * weights.size()));
  std::size_t count = 0;
  for (int token = 0; token < std::ssize(weights); ++token) {
    candidates[count] = {.weight = weights[token], .token = token};
    count += weights[token] >= least ? 1 : 0;
  }
  const Candidate last = last_within({candidates, count}, top_p * total);
  const std::span<const Candidate> ranked(candidates, count);
  std::ranges::fill(weights, 0.0F);
  for (const Candidate candidate : ranked) {
    if (!is_likelier(last, candidate)) weights[candidate.token] = candidate.weight;
  }
}

// The first token at which the sum of the weights passes `uniform` times their total.
int token_at(std::span<const float> weights, double uniform) {
  constexpr int kBlock = 256;
  const int count = static_cast<int>(weights.size());
  double left = uniform * mass_of(weights);
  int token = 0;
  for (; token + kBlock < count; token += kBlock) {
    const double mass = mass_of(weights.subspan(token, kBlock));
    if (mass > left) break;
    left -= mass;
  }
  for (; token < count; ++token) {
    left -= weights[token];
    if (left < 0) return token;
  }
  // Rounding has left a trace of the total: take the last token that has a weight.
  do --token;
  while (weights[token] == 0);
  return token;
}

}  // namespace

void sample(const Context& context, const View& logits, std::span<const Draw> draws,
            std::span<int> tokens) {
  const RowKernels& kernels = rowwise_kernels().by_dtype[static_cast<int>(logits.dtype)];
  const auto vocabulary = static_cast<int>(logits.shape[1]);
  const Workers workers(context, std::clamp<int>(std::ssize(draws), 1, Workers(context).count));
  // Not zeroed, so that a greedy step touches none of it.
  const std::size_t room = static_cast<std::size_t>(workers.count) * vocabulary;
  const auto all_weights = std::make_unique_for_overwrite<float[]>(room);
  const auto all_candidates = std::make_unique_for_overwrite<Candidate[]>(room);

  workers.for_each(std::ssize(draws), [&](std::int64_t i, int worker) {
    const Draw& draw = draws[i];
    const std::byte* row = address(logits, draw.row);
    tokens[i] = kernels.argmax(row, vocabulary);
    if (tokens[i] < 0 || draw.temperature == 0) return;
    const std::size_t own = static_cast<std::size_t>(worker) * vocabulary;
    const std::span weights(&all_weights[own], vocabulary);
    // Neither 0 nor infinity, whose product with a logit's distance from the top could be NaN.
    const auto scale =
        static_cast<float>(std::clamp<double>(1 / draw.temperature, FLT_MIN, FLT_MAX));
    kernels.weights(row, tokens[i], scale, weights.data(), vocabulary);
    if (draw.top_p < 1) keep_top_p(weights, draw.top_p, &all_candidates[own]);
    tokens[i] = token_at(weights, draw.uniform);
  });
}

}  // namespace octavo::cpu
