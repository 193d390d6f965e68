// Prefills two requests and then decodes both, in buffers that are padded with NaN to a fixed size.
// Queries are 0 and the value at position p is p, so a token's output is the mean position, p / 2.
#include <octavo/octavo.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  using namespace octavo;
  using Integers = std::vector<std::int64_t>;
  constexpr std::int64_t kDim = 64, kPage = 16, kRows = 32;

  // Once: the cache, the plan and its scratch.
  const CacheLayout layout(8, kPage);
  const Plan plan(
      {.q_heads = 1, .kv_heads = 1, .head_dim = kDim, .block_size = kPage},
      {.num_blocks = layout.live_blocks(), .max_tokens = kRows, .max_seqs = 2, .max_kv_len = 64});
  std::vector<std::byte> scratch(plan.scratch_bytes());
  std::vector<float> keys(layout.kernel_blocks() * kPage * kDim, NAN), values = keys;
  std::vector<float> q(kRows * kDim), k = q, v = q, out = q;
  const MutableView k_cache(keys.data(), DType::kFloat32, {layout.kernel_blocks(), kPage, 1, kDim}),
      v_cache(values.data(), DType::kFloat32, {layout.kernel_blocks(), kPage, 1, kDim});
  auto rows = [&](auto& x) { return MutableView(x.data(), DType::kFloat32, {kRows, 1, kDim}); };

  BlockPool pool(layout);
  Integers requests = {0, 1}, query_lens(2), kv_lens(2), pending[] = {Integers(5), Integers(15)};
  for (const auto r : requests) pool.admit(r, pending[r]);

  for (int step = 0; step < 4; ++step) {
    // Once per step: pages for the new tokens, and the schedule.
    auto row = v.begin();
    for (const auto r : requests) {
      query_lens[r] = std::ssize(pending[r]);
      if (!pool.reserve(r, query_lens[r])) return 1;
      for (int i = 0; i < query_lens[r]; ++i) row = std::fill_n(row, kDim, kv_lens[r]++);
    }
    std::fill(row, v.end(), NAN);
    const BlockTable table = pool.table(requests);
    const Binding binding = plan.bind(
        scratch, {.query_lens = {query_lens.data(), DType::kInt64, {2}},
                  .kv_lens = {kv_lens.data(), DType::kInt64, {2}},
                  .block_table = {table.pages.data(), DType::kInt32, {table.rows, table.columns}}});

    // Once per layer. A model would project q, k and v here.
    binding.append(rows(k), rows(v), k_cache, v_cache);
    binding.run(rows(q), k_cache, v_cache, rows(out));

    std::printf("step %d: outputs %g and %g, padding %g\n", step, out[(query_lens[0] - 1) * kDim],
                out[(query_lens[0] + query_lens[1] - 1) * kDim], out.back());
    for (const auto r : requests) {
      pool.commit(r, pending[r]);
      pending[r].resize(1);  // A model would sample the next token here.
    }
  }
}
