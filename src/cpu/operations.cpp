#include "cpu/operations.h"

#include <algorithm>
#include <array>

#include "core/access.h"
#include "cpu/driver.h"
#include "cpu/formats.h"
#include "cpu/parallel.h"
#include "octavo/limits.h"

namespace octavo::cpu {
namespace {

// The least memory traffic that is worth waking another thread for.
constexpr std::int64_t kGrainBytes = 64 << 10;

// Calls `body(row)` for rows that each move about `row_bytes`.
template <class Body>
void for_each_row(std::int64_t rows, std::int64_t row_bytes, int threads, const Body& body) {
  const std::int64_t grain = ceil_div(kGrainBytes, std::max<std::int64_t>(row_bytes, 1));
  parallel_for(ceil_div(rows, grain), threads, [&](std::int64_t chunk, int) {
    for (std::int64_t row = chunk * grain; row < std::min((chunk + 1) * grain, rows); ++row) {
      body(row);
    }
  });
}

void merge_partials(const Problem& problem) {
  const Step& step = problem.step;
  const LayerSpec& spec = problem.spec;

  const std::int64_t row_bytes = spec.v_dim() * std::int64_t{sizeof(float)} * kMaxSegments / 2;
  for_each_row(step.totals().split_rows, row_bytes, step.threads(), [&](std::int64_t row) {
    const Request& request = owner_of_split_row(step.requests(), row);
    row -= request.first_split_row;
    Normalizer total;
    std::array<float, kMaxMlaDim> values;
    for (std::int32_t segment = 0; segment < request.grid.count; ++segment) {
      const Partial part(spec, step.shared().data(), request, segment, row);
      fold(problem.kernels, total, values.data(), *part.normalizer, part.values,
           static_cast<int>(spec.v_dim()));
    }
    problem.finish(request.first_token + (row / spec.q_heads), row % spec.q_heads, total,
                   values.data());
  });
}

void clear_padding(const Problem& problem) {
  const Step& step = problem.step;
  const LayerSpec& spec = problem.spec;
  for_each_row(problem.output.tokens() - step.tokens(),
               spec.q_heads * spec.v_dim() * dtype_size(spec.dtype), step.threads(),
               [&](std::int64_t row) {
                 for (std::int64_t head = 0; head < spec.q_heads; ++head) {
                   problem.output.write(step.tokens() + row, head, {}, nullptr);
                 }
               });
}

}  // namespace

void run(const Problem& problem) {
  const Step& step = problem.step;
  parallel_for(step.totals().tasks, step.threads(), [&](std::int64_t index, int thread) {
    attend(problem, task_at(problem.spec, step.requests(), index), step.workspace(thread));
  });
  merge_partials(problem);
  clear_padding(problem);
}

void append(const LayerSpec& spec, std::initializer_list<Store> stores, const View& slots,
            int threads) {
  const auto encode = kernels_for(spec.dtype, spec.kv_format).encode;
  const std::int64_t tokens = slots.shape[0];
  const std::int64_t token_bytes =
      spec.kv_heads * (spec.k_size() + spec.v_size()) * dtype_size(spec.dtype);
  const std::int64_t shares =
      std::clamp<std::int64_t>(tokens * token_bytes / kGrainBytes, 1, threads);
  // Threads share out the slots, not the tokens, so that the last token of a slot always wins.
  constexpr std::int64_t kSlotsTogether = 16;
  parallel_for(shares, threads, [&](std::int64_t share, int) {
    for (std::int64_t token = 0; token < tokens; ++token) {
      const std::int64_t slot = integer_at(slots, token);
      if (slot < 0 || slot / kSlotsTogether % shares != share) continue;
      const std::int64_t page = slot / spec.block_size;
      const std::int64_t row = slot % spec.block_size;
      for (const auto& [rows, cache, scale] : stores) {
        for (std::int64_t head = 0; head < spec.kv_heads; ++head) {
          encode(address(rows, token, head), scale_of(scale, head), address(cache, page, row, head),
                 static_cast<int>(rows.shape[2]), static_cast<int>(spec.v_dim()));
        }
      }
    }
  });
}

void merge(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
           const MutableView& lse, int threads) {
  const Kernels& kernels = kernels_for(outs[0].dtype);
  const Output output(out, lse);
  const std::int64_t heads = out.shape[1];
  const std::int64_t dim = out.shape[2];
  const std::int64_t row_bytes = dim * dtype_size(out.dtype) * std::ssize(outs);
  for_each_row(out.shape[0] * heads, row_bytes, threads, [&](std::int64_t row) {
    const std::int64_t token = row / heads;
    const std::int64_t head = row % heads;
    Normalizer total;
    std::array<float, kMaxMlaDim> values;
    std::array<float, kMaxMlaDim> part;
    for (std::size_t i = 0; i < outs.size(); ++i) {
      const float part_lse = float_at(lses[i], token, head);
      if (part_lse == kMinusInfinity) continue;
      kernels.widen(address(outs[i], token, head), part.data(), static_cast<int>(dim));
      fold(kernels, total, values.data(), {.max = part_lse, .sum = 1}, part.data(),
           static_cast<int>(dim));
    }
    output.write(token, head, total, values.data());
  });
}

}  // namespace octavo::cpu
