// Prefills two requests and then decodes both, in buffers that are padded with NaN to a fixed size.
//
// Queries are 0 and the value at position p is p, so a token's output is the mean position, p / 2.

#include <octavo/octavo.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

int main() {
  using octavo::DType;
  constexpr std::int64_t kDim = 64, kPage = 16, kRows = 32, kSeqs = 2;

  // Once: the cache, the plan and its scratch.
  const octavo::CacheLayout layout(8, kPage);
  const octavo::Plan plan({.q_heads = 1, .kv_heads = 1, .head_dim = kDim, .block_size = kPage},
                          {.num_blocks = layout.live_blocks(),
                           .max_tokens = kRows,
                           .max_seqs = kSeqs,
                           .max_kv_len = 64});
  std::vector<std::byte> scratch(plan.scratch_bytes());

  std::vector<float> keys(layout.kernel_blocks() * kPage * kDim, NAN), values = keys;
  std::vector<float> zeros(kRows * kDim), v(kRows * kDim), out(kRows * kDim);
  const auto pages = [&](std::vector<float>& data) {
    return octavo::MutableView(data.data(), DType::kFloat32,
                               {layout.kernel_blocks(), kPage, 1, kDim});
  };
  const auto rows = [&](std::vector<float>& data) {
    return octavo::MutableView(data.data(), DType::kFloat32, {kRows, 1, kDim});
  };

  octavo::BlockPool pool(layout);
  const std::vector<std::int64_t> requests = {0, 1};
  std::vector<std::vector<std::int64_t>> pending = {std::vector<std::int64_t>(5),
                                                    std::vector<std::int64_t>(15)};
  std::vector<std::int64_t> query_lens(kSeqs), kv_lens(kSeqs);
  for (const std::int64_t r : requests) pool.admit(r, pending[r]);

  for (int step = 0; step < 4; ++step) {
    // Once per step: pages for the new tokens, and the schedule.
    std::ranges::fill(v, NAN);
    auto row = v.begin();
    for (const std::int64_t r : requests) {
      query_lens[r] = std::ssize(pending[r]);
      if (!pool.reserve(r, query_lens[r])) return 1;
      for (std::int64_t i = 0; i < query_lens[r]; ++i) {
        row = std::fill_n(row, kDim, static_cast<float>(kv_lens[r]++));
      }
    }
    const octavo::BlockTable table = pool.table(requests);
    const octavo::Binding binding = plan.bind(
        scratch, {.query_lens = {query_lens.data(), DType::kInt64, {kSeqs}},
                  .kv_lens = {kv_lens.data(), DType::kInt64, {kSeqs}},
                  .block_table = {table.pages.data(), DType::kInt32, {table.rows, table.columns}}});

    // Once per layer.
    binding.append(rows(zeros), rows(v), pages(keys), pages(values));
    binding.run(rows(zeros), pages(keys), pages(values), rows(out));

    std::printf("step %d: outputs %g and %g, padding %g\n", step, out[(query_lens[0] - 1) * kDim],
                out[(query_lens[0] + query_lens[1] - 1) * kDim], out.back());
    for (const std::int64_t r : requests) {
      pool.commit(r, pending[r]);
      pending[r].resize(1);  // A model would sample the next token here.
    }
  }
}
