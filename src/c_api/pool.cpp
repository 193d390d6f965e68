// The C API: the block pool. Each function checks the pointers to its results before it changes
// the pool.

#include <algorithm>
#include <vector>

#include "c_api/call.h"
#include "octavo/block_pool.h"
#include "octavo/limits.h"

using namespace octavo;
using namespace octavo::c;

struct octavo_pool {
  CacheLayout layout;
  BlockPool blocks;
};

namespace {

// A model has a pool for each kind of layer. The bound keeps a wild count from being followed.
constexpr std::int64_t kMaxPools = 1024;

struct Prompt {
  std::span<const std::int64_t> tokens;
  Salt salt;
};

Prompt to_prompt(const Call& call, const octavo_prompt* given) {
  const octavo_prompt prompt = call.read("prompt", given);
  const auto salt = call.items("salt", static_cast<const char*>(prompt.salt), "salt_bytes",
                               prompt.salt_bytes, kMaxSaltBytes);
  // An empty salt is most likely a forgotten length, and would let tenants share blocks.
  if (prompt.salt != nullptr && salt.empty()) call.fail("salt is given, but salt_bytes is 0");
  return {call.items("tokens", prompt.tokens, "num_tokens", prompt.num_tokens, kMaxKvLen),
          salt.empty() ? Salt() : std::string_view(salt.data(), salt.size())};
}

}  // namespace

octavo_status octavo_pool_create(const octavo_pool_spec* spec, octavo_pool** pool) {
  if (pool != nullptr) *pool = nullptr;
  return guarded(__func__, [&](const Call& call) {
    octavo_pool*& result = call.at("pool", pool);
    const octavo_pool_spec own = call.read("spec", spec);
    const CacheLayout layout(own.kv_blocks, own.kv_block_size, unless_zero(own.kernel_block_size),
                             own.shared != 0);
    result = new octavo_pool{layout, BlockPool(layout, {.prefix_cache = own.prefix_cache != 0,
                                                        .window = unless_zero(own.window),
                                                        .state_slots = own.state_slots,
                                                        .speculate = own.speculate})};
  });
}

void octavo_pool_destroy(octavo_pool* pool) { delete pool; }

octavo_status octavo_pool_get_info(const octavo_pool* pool, octavo_pool_info* info) {
  return guarded(__func__, [&](const Call& call) {
    const auto& [layout, blocks] = call.at("pool", pool);
    write(call.result("info", info),
          octavo_pool_info{.size = 0,
                           .kernel_blocks = layout.kernel_blocks(),
                           .live_blocks = layout.live_blocks(),
                           .pad_block = layout.pad_block(),
                           .free_blocks = blocks.free_blocks(),
                           .free_state_slots = blocks.free_state_slots()});
  });
}

octavo_status octavo_pool_lookup(octavo_pool* const* pools, int64_t num_pools,
                                 const octavo_prompt* prompt, int64_t limit, int64_t* cached) {
  return guarded(__func__, [&](const Call& call) {
    std::vector<const BlockPool*> all;
    for (const octavo_pool* pool : call.items("pools", pools, "num_pools", num_pools, kMaxPools))
      all.push_back(&call.at({"pools", std::ssize(all)}, pool).blocks);
    const auto [tokens, salt] = to_prompt(call, prompt);
    call.at("cached", cached) = BlockPool::lookup_all(all, tokens, limit, salt);
  });
}

octavo_status octavo_pool_admit(octavo_pool* pool, int64_t request, const octavo_prompt* prompt,
                                int64_t limit, int64_t* cached) {
  return guarded(__func__, [&](const Call& call) {
    std::int64_t& result = call.at("cached", cached);
    const auto [tokens, salt] = to_prompt(call, prompt);
    result = call.at("pool", pool).blocks.admit(request, tokens, limit, salt);
  });
}

octavo_status octavo_pool_fork(octavo_pool* pool, int64_t parent, int64_t child,
                               octavo_fork_copies* copies) {
  return guarded(__func__, [&](const Call& call) {
    const auto result = call.result("copies", copies);
    const std::optional<ForkCopies> forked = call.at("pool", pool).blocks.fork(parent, child);
    if (!forked) call.fail<PoolFull>("the pool has no room for a fork of request ", parent);
    // The pages lie in one KV block, and so are consecutive.
    const auto& [pages, states] = *forked;
    const auto page = pages.empty() ? ForkCopies::Copy{} : pages.front();
    const auto state = states.empty() ? ForkCopies::Copy{} : states.front();
    write(result, octavo_fork_copies{0, std::ssize(pages), page.from, page.to, std::ssize(states),
                                     state.from, state.to});
  });
}

octavo_status octavo_pool_reserve(octavo_pool* pool, int64_t request, int64_t n) {
  return guarded(__func__, [&](const Call& call) {
    if (!call.at("pool", pool).blocks.reserve(request, n))
      call.fail<PoolFull>("the pool has no room for ", n, " more tokens of request ", request);
  });
}

octavo_status octavo_pool_table(const octavo_pool* pool, const int64_t* requests, int64_t seqs,
                                int64_t columns, int32_t* table) {
  return guarded(__func__, [&](const Call& call) {
    const auto& [layout, blocks] = call.at("pool", pool);
    const BlockTable own = blocks.table(call.items("requests", requests, "seqs", seqs, kMaxSeqs));
    call.range("columns", columns, 0, kMaxBlocks);
    if (columns < own.columns)
      call.fail("columns is ", columns, ", but a request has ", own.columns, " pages");
    const auto entries = call.items("table", table, "seqs * columns", seqs * columns, kMaxBlocks);
    std::ranges::fill(entries, static_cast<std::int32_t>(layout.pad_block()));
    for (std::int64_t row = 0; row < seqs; ++row) {
      std::copy_n(own.pages.begin() + (row * own.columns), own.columns,
                  entries.begin() + (row * columns));
    }
  });
}

octavo_status octavo_pool_state_step(octavo_pool* pool, const int64_t* requests, int64_t seqs,
                                     const int64_t* query_lens, const int64_t* drafts,
                                     int32_t* state_slots, uint8_t* has_state,
                                     int32_t* save_slots) {
  return guarded(__func__, [&](const Call& call) {
    const auto per_seq = [&](Name name, auto* first) {
      return call.items(name, first, "seqs", seqs, kMaxSeqs);
    };
    const auto lengths = per_seq("query_lens", query_lens);
    const auto slots = per_seq("state_slots", state_slots);
    const auto flags = per_seq("has_state", has_state);
    if (std::ranges::count(lengths, 0) < seqs) call.at("save_slots", save_slots);
    const StateStep step = call.at("pool", pool)
                               .blocks.state_step(per_seq("requests", requests), lengths,
                                                  {drafts, drafts != nullptr ? lengths.size() : 0});
    std::ranges::copy(step.state_slots, slots.begin());
    std::ranges::copy(step.has_state, flags.begin());
    std::ranges::copy(step.save_slots, save_slots);
  });
}

octavo_status octavo_pool_commit(octavo_pool* pool, int64_t request, const int64_t* tokens,
                                 int64_t num_tokens) {
  return guarded(__func__, [&](const Call& call) {
    call.at("pool", pool)
        .blocks.commit(request, call.items("tokens", tokens, "num_tokens", num_tokens, kMaxKvLen));
  });
}

octavo_status octavo_pool_truncate(octavo_pool* pool, int64_t request, int64_t n, int64_t* kept) {
  return guarded(__func__, [&](const Call& call) {
    std::int64_t& result = call.at("kept", kept);
    result = call.at("pool", pool).blocks.truncate(request, n);
  });
}

octavo_status octavo_pool_release_before(octavo_pool* pool, int64_t request, int64_t n) {
  return guarded(
      __func__, [&](const Call& call) { call.at("pool", pool).blocks.release_before(request, n); });
}

octavo_status octavo_pool_free_request(octavo_pool* pool, int64_t request) {
  return guarded(__func__, [&](const Call& call) { call.at("pool", pool).blocks.free(request); });
}
