#include "core/step.h"

#include <algorithm>

#include "core/access.h"
#include "core/batch_reader.h"
#include "core/rules.h"
#include "core/scratch.h"

namespace octavo {

std::uint64_t hash_of_plan(const LayerSpec& spec, const Limits& limits) {
  const Variant& variant = spec.variant;
  const std::int64_t facts[] = {
      // The spec.
      spec.q_heads, spec.kv_heads, spec.head_dim, spec.v_dim(), spec.block_size,
      static_cast<std::int64_t>(spec.dtype), static_cast<std::int64_t>(spec.kv_format),
      variant.window.left.value_or(-1), variant.window.right.value_or(-1),
      variant.chunk.value_or(-1), variant.chunk_lookback, variant.clamp_ranges ? 1 : 0,
      spec.shard.rank, spec.shard.world, spec.shard.interleave,
      static_cast<std::int64_t>(spec.kind), spec.topk,
      // The limits.
      limits.num_blocks, limits.max_tokens, limits.max_seqs, limits.max_kv_len,
      limits.max_threads.value_or(1)};
  return hash(&facts);
}

Step::Step(const LayerSpec& spec, const Limits& limits, const Backend& backend, std::byte* scratch)
    : spec_(spec), limits_(limits), backend_(backend) {
  Carver carver(scratch);
  header_ = carver.take<Header>(1);
  requests_ = carver.take<Request>(limits.max_seqs);
  marks_ = carver.take<Mark>(limits.max_tokens);
  slots_ = carver.take<std::int64_t>(2 * limits.max_tokens);
  shared_ = carver.take<std::byte>(backend.shared_bytes);
  workspaces_ = carver.take<std::byte>(limits.max_threads.value_or(1) * backend.workspace_bytes);
  bytes_ = carver.bytes();
}

void Step::write(const Batch& batch, int threads, bool split) const {
  std::int64_t count = 0;
  std::int32_t tokens = 0;
  for (std::int32_t i = 0; i < sequences_of(batch); ++i) {
    if (integer_at(batch.query_lens, i) == 0) continue;
    Request& request = requests_[count++];
    request = {.sequence = read_sequence(batch, i, tokens, marks_ + tokens),
               .table_row = i,
               .first_token = tokens};
    request.tile = backend_.tile_shape(spec_, request.sequence.query_len);
    request.grid =
        segment_grid(visibility(request), request.tile.keys, request.tile.min_segment, split);
    tokens += request.sequence.query_len;
  }
  header_->requests = count;
  header_->tokens = tokens;
  header_->threads = threads;
  header_->totals = schedule(spec_, std::span(requests_, count), threads, backend_.policy);
  header_->shared_slot = write_slots(batch.block_table);
  header_->checksum = checksum(batch.block_table);
}

// Slots come from the live sequences alone, so a padding row has nowhere to write.
template <class Body>
void Step::for_each_slot(const View& table, const Body& body) const {
  const auto block_size = static_cast<std::int32_t>(spec_.block_size);
  const auto slot_of = [&](const Request& request, std::int32_t position) -> std::int64_t {
    const std::int32_t key = stored_key(spec_.shard, request.sequence, position);
    if (key < 0) return -1;
    const std::int64_t page = integer_at(table, request.table_row, key / block_size);
    // A sparse step need not see its own keys, so only append refuses such a page.
    if (page < 0 || page >= limits_.num_blocks) return -1;
    return (page * block_size) + (key % block_size);
  };
  for (const Request& request : requests()) {
    for (std::int32_t query = 0; query < request.sequence.query_len; ++query)
      body(slots_[request.first_token + query],
           slot_of(request, request.sequence.context() + query));
  }
}

std::int64_t Step::write_slots(const View& table) const {
  for_each_slot(table, [](std::int64_t& kept, std::int64_t slot) { kept = slot; });
  std::int64_t* const sorted = slots_ + tokens();
  std::int64_t* const end = std::copy_if(slots_, sorted, sorted, [](auto s) { return s >= 0; });
  std::sort(sorted, end);
  const std::int64_t* const shared = std::adjacent_find(sorted, end);
  return shared == end ? -1 : *shared;
}

std::uint64_t Step::checksum(const View& table) const {
  const Header& header = *header_;
  const std::int64_t facts[] = {header.requests, header.tokens, header.threads, header.totals.tasks,
                                header.totals.split_rows, header.shared_slot,
                                // The table.
                                reinterpret_cast<std::intptr_t>(table.data),
                                static_cast<std::int64_t>(table.dtype), table.shape[0],
                                table.shape[1], table.strides[0], table.strides[1]};
  return hash(&facts) ^ hash_of_plan(spec_, limits_) ^ hash(requests_, header.requests) ^
         hash(marks_, tokens());
}

void Step::verify(const Check& check, const View& table) const {
  if (header_->requests < 0 || header_->requests > limits_.max_seqs || tokens() < 0 ||
      tokens() > limits_.max_tokens || header_->checksum != checksum(table)) {
    check.fail(
        "scratch no longer holds this binding: it was overwritten, or bound with another "
        "plan or block_table; use the binding that the latest bind returned");
  }
}

View Step::slots(const Check& check, const View& table) const {
  for_each_slot(table, [&](const std::int64_t& kept, std::int64_t slot) {
    if (kept != slot)
      check.fail("block_table or scratch has changed since bind, at token ", &kept - slots_,
                 "; bind again");
  });
  if (const std::int64_t slot = header_->shared_slot; slot >= 0) {
    const std::int64_t* const begin = slots_;
    const std::int64_t* const end = begin + tokens();
    const std::int64_t* const first = std::find(begin, end, slot);
    check.fail("block_table sends tokens ", first - begin, " and ",
               std::find(std::min(first + 1, end), end, slot) - begin, " both to row ",
               slot % spec_.block_size, " of page ", slot / spec_.block_size,
               ", but each needs a slot of its own");
  }
  return {slots_, DType::kInt64, {tokens()}};
}

Visibility Step::visibility(const Request& request) const {
  return visibility_of(spec_, request, marks_, spec_.topk);
}

std::span<const Request> Step::requests() const {
  return {requests_, static_cast<std::size_t>(header_->requests)};
}

}  // namespace octavo
