#include "octavo/block_pool.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/arithmetic.h"
#include "base/check.h"
#include "cache/pool_access.h"
#include "cache/state_lease.h"
#include "cache/store.h"
#include "octavo/limits.h"

namespace octavo {
namespace {

using cache::Id;
using cache::kNone;
using cache::NodeId;
using cache::PrefixTree;
using cache::Tokens;

// What one request holds of the pool.
struct Lease {
  std::vector<Id> blocks;  // kNone for those released.
  std::int64_t committed = 0;
  std::int64_t released = 0;  // Leading blocks that are not held, being behind the window.
  NodeId root = kNone;        // A reference to the root of its salt.
  // With a prefix cache: a reference to the node of each full block, and the tokens after them.
  std::vector<NodeId> path;
  std::vector<std::int64_t> tail;
  cache::StateLease state;
};

}  // namespace

struct BlockPool::Impl {
  [[nodiscard]] std::int64_t block_size() const { return layout.kv_block_size(); }
  [[nodiscard]] bool is_hybrid() const { return options.state_slots > 0; }
  [[nodiscard]] std::int64_t working_slots() const {
    return is_hybrid() ? 1 + options.speculate : 0;
  }
  [[nodiscard]] std::int64_t snapshot_period() const {
    return options.prefix_cache ? block_size() : 0;
  }
  [[nodiscard]] std::int64_t room(const Lease& lease) const {
    return (std::ssize(lease.blocks) * block_size()) - lease.committed;
  }

  // The first block that the query at this position sees.
  [[nodiscard]] std::int64_t first_seen(std::int64_t position) const {
    if (!options.window) return 0;
    return std::max<std::int64_t>(position + 1 - *options.window, 0) / block_size();
  }

  [[nodiscard]] Id state_after(std::span<const NodeId> path) const {
    return path.empty() ? kNone : store.tree[path.back()].state;
  }

  Lease& lease_of(const Check& check, std::int64_t request) {
    const auto found = leases.find(request);
    if (found == leases.end()) {
      check.fail("request ", request, " is not in the pool; admit it first");
    }
    return found->second;
  }

  void check_new(const Check& check, std::int64_t request) const {
    if (leases.contains(request)) {
      check.fail("request ", request, " is in the pool already; free it first");
    }
  }

  // The nodes of the longest prefix that a request can resume from. The length of each such prefix
  // is added to `hits`, if that is given.
  [[nodiscard]] std::vector<NodeId> match(const Check& check, Tokens tokens,
                                          std::optional<std::int64_t> limit, Salt salt,
                                          std::vector<std::int64_t>* hits = nullptr) const {
    check.range("the number of tokens", std::ssize(tokens), 1, kMaxKvLen);
    if (limit && *limit < 0) check.fail("limit is ", *limit, ", but must not be negative");
    check.range("the length of salt", std::ssize(salt.value_or("")), 0, kMaxSaltBytes);
    const std::int64_t most = std::min(std::ssize(tokens) - 1, limit.value_or(kMaxKvLen));
    std::vector<NodeId> path;
    std::int64_t hit = 0;
    std::int64_t after_gap = 0;  // All blocks from this one on are cached.
    NodeId node = store.tree.find_root(salt);
    for (std::int64_t end = block_size(); node != kNone && end <= most; end += block_size()) {
      node = store.tree.find(node, tokens.subspan(end - block_size(), block_size()));
      if (node == kNone) break;
      path.push_back(node);
      if (store.tree[node].block == kNone) after_gap = std::ssize(path);
      if (after_gap <= first_seen(end) && (!is_hybrid() || state_after(path) != kNone)) {
        hit = std::ssize(path);
        if (hits != nullptr) hits->push_back(end);
      }
    }
    path.resize(hit);
    return path;
  }

  // Enters the blocks that these tokens fill into the prefix cache.
  void publish(Lease& lease, Tokens tokens) {
    while (!tokens.empty()) {
      const Tokens part = tokens.first(std::min(tokens.size(), block_size() - lease.tail.size()));
      tokens = tokens.subspan(part.size());
      lease.tail.insert(lease.tail.end(), part.begin(), part.end());
      if (std::ssize(lease.tail) < block_size()) return;
      const NodeId parent = lease.path.empty() ? lease.root : lease.path.back();
      lease.path.push_back(store.tree.insert(parent, lease.tail));
      store.offer_block(lease.path.back(), lease.blocks[lease.path.size() - 1]);
      lease.tail.clear();
    }
  }

  void give_back(Lease& lease, std::int64_t index) {
    const Id block = std::exchange(lease.blocks[index], kNone);
    // Offer the block again: another request's block may have been cached for these tokens at
    // commit, and evicted since.
    if (index < std::ssize(lease.path)) store.offer_block(lease.path[index], block);
    store.blocks.drop(block);
  }

  // The longest prefix, of at most n tokens, that the request can resume from.
  [[nodiscard]] std::int64_t resume_point(const Lease& lease, std::int64_t n) const {
    std::int64_t blocks = n / block_size();
    if (is_hybrid() && (n < lease.committed || lease.state.stepped() > 0)) {
      blocks = std::min(blocks, std::ssize(lease.path));
      while (blocks > 0 && state_after(std::span(lease.path).first(blocks)) == kNone) --blocks;
      n = blocks * block_size();
    } else if (n % block_size() != 0 && store.blocks.is_shared(lease.blocks[blocks])) {
      n = blocks * block_size();
    }
    return (options.window ? first_seen(n) : blocks) < lease.released ? 0 : n;
  }

  // Blocks are given back from the last to the first, so that a prefix is evicted from its end.
  void shrink(Lease& lease, std::int64_t tokens) {
    const std::int64_t full = tokens / block_size();
    const std::int64_t kept = ceil_div(tokens, block_size());
    for (std::int64_t i = std::ssize(lease.blocks); i-- > std::max(kept, lease.released);) {
      give_back(lease, i);
    }
    lease.blocks.resize(kept);
    lease.released = std::min(lease.released, kept);
    lease.committed = tokens;
    if (!options.prefix_cache) return;

    if (full < std::min(kept, std::ssize(lease.path))) {  // A full block will be written again.
      const NodeId node = lease.path[full];
      lease.tail.assign(store.tree.tokens(node).begin(), store.tree.tokens(node).end());
      if (store.tree[node].block == lease.blocks[full]) store.evict_block(node);
    }
    lease.tail.resize(tokens % block_size());
    for (; std::ssize(lease.path) > full; lease.path.pop_back()) {
      store.tree.release(lease.path.back());
    }
  }

  CacheLayout layout;
  PoolOptions options;
  cache::Store store{.tree = PrefixTree(block_size()),
                     .blocks = cache::IdPool(layout.kv_blocks()),
                     .states = cache::IdPool(options.state_slots)};
  std::unordered_map<std::int64_t, Lease> leases{};
};

BlockPool::BlockPool(const CacheLayout& layout, const PoolOptions& options)
    : impl_(std::make_unique<Impl>(Impl{.layout = layout, .options = options})) {
  const Check check("BlockPool");
  if (options.window && *options.window < 1) {
    check.fail("window is ", *options.window, ", but must be at least 1");
  }
  check.range("state_slots", options.state_slots, 0, kMaxStateSlots);
  check.range("speculate", options.speculate, 0, kMaxTokens - 1);
  if (impl_->is_hybrid() && options.state_slots <= options.speculate) {
    check.fail("state_slots is ", options.state_slots, ", but one request needs 1 + speculate, ",
               1 + options.speculate);
  }
}

BlockPool::BlockPool(BlockPool&&) noexcept = default;
BlockPool& BlockPool::operator=(BlockPool&&) noexcept = default;
BlockPool::~BlockPool() = default;

std::int64_t BlockPool::lookup(Tokens tokens, std::optional<std::int64_t> limit, Salt salt) const {
  return std::ssize(impl_->match(Check("lookup"), tokens, limit, salt)) * impl_->block_size();
}

std::int64_t BlockPool::lookup_all(std::span<const BlockPool* const> pools, Tokens tokens,
                                   std::optional<std::int64_t> limit, Salt salt) {
  const Check check("lookup_all");
  if (pools.empty() || std::ranges::count(pools, nullptr) > 0)
    check.fail("pools must hold at least one pool, and nothing else");
  std::vector<std::int64_t> hits;
  for (const BlockPool* pool : pools)
    std::ignore = pool->impl_->match(check, tokens, limit, salt, &hits);
  // Each pool lists a length at most once, so a length that all pools have fills a run of hits.
  std::ranges::sort(hits, std::greater());
  for (std::size_t i = 0; i + pools.size() <= hits.size(); ++i) {
    if (hits[i] == hits[i + pools.size() - 1]) return hits[i];
  }
  return 0;
}

std::int64_t BlockPool::admit(std::int64_t request, Tokens tokens,
                              std::optional<std::int64_t> limit, Salt salt) {
  const Check check("admit");
  std::vector<NodeId> path = impl_->match(check, tokens, limit, salt);
  impl_->check_new(check, request);
  cache::Store& store = impl_->store;
  Lease& lease = impl_->leases[request];
  lease.root = store.tree.insert_root(salt);
  lease.path = std::move(path);
  lease.committed = std::ssize(lease.path) * impl_->block_size();
  lease.released = impl_->first_seen(lease.committed);
  for (const NodeId node : lease.path) {
    store.tree.retain(node);
    const bool is_seen = std::ssize(lease.blocks) >= lease.released;
    lease.blocks.push_back(is_seen ? store.blocks.hold(store.tree[node].block) : kNone);
  }
  lease.state.restart(store, impl_->state_after(lease.path));
  return lease.committed;
}

std::optional<ForkCopies> BlockPool::fork(std::int64_t parent, std::int64_t child) {
  const Check check("fork");
  const Lease& from = impl_->lease_of(check, parent);
  impl_->check_new(check, child);
  if (from.state.stepped() > 0) {
    check.fail("request ", parent, " has a step that is not committed; commit it first");
  }
  const std::int64_t full = from.committed / impl_->block_size();
  const std::int64_t tail = from.committed % impl_->block_size();
  if ((tail > 0 && free_blocks() == 0) || impl_->working_slots() > free_state_slots()) {
    return std::nullopt;
  }

  cache::Store& store = impl_->store;
  Lease& to = impl_->leases[child] = {.blocks = {from.blocks.begin(), from.blocks.begin() + full},
                                      .committed = from.committed,
                                      .released = from.released,
                                      .root = from.root,
                                      .path = from.path,
                                      .tail = from.tail,
                                      .state = {}};
  store.tree.retain(to.root);
  for (const NodeId node : to.path) store.tree.retain(node);
  for (const Id block : std::span(to.blocks).subspan(to.released)) store.blocks.hold(block);

  ForkCopies copies;
  if (tail > 0) to.blocks.push_back(store.take_block());
  const auto split = static_cast<Id>(impl_->layout.split());
  for (Id page = 0; page < ceil_div(tail, impl_->layout.kernel_block_size()); ++page) {
    copies.pages.push_back(
        {.from = (from.blocks[full] * split) + page, .to = (to.blocks[full] * split) + page});
  }
  to.state.take_working_slots(store, impl_->working_slots());
  if (from.state.latest() != kNone) {
    copies.states.push_back({.from = from.state.latest(), .to = to.state.any_slot()});
    to.state.restart(store, to.state.any_slot());
  }
  return copies;
}

bool BlockPool::reserve(std::int64_t request, std::int64_t n) {
  const Check check("reserve");
  Lease& lease = impl_->lease_of(check, request);
  check.range("n", n, 0, kMaxKvLen - lease.committed);
  const std::int64_t needed = ceil_div(lease.committed + n, impl_->block_size());
  const std::int64_t slots = lease.state.has_working_slots() ? 0 : impl_->working_slots();
  if (needed - std::ssize(lease.blocks) > free_blocks() || slots > free_state_slots()) return false;
  while (std::ssize(lease.blocks) < needed) lease.blocks.push_back(impl_->store.take_block());
  lease.state.take_working_slots(impl_->store, slots);
  return true;
}

StateStep BlockPool::state_step(std::span<const std::int64_t> requests,
                                std::span<const std::int64_t> query_lens,
                                std::span<const std::int64_t> drafts) {
  const Check check("state_step");
  if (!impl_->is_hybrid()) check.fail("the pool has no state slots; make it with state_slots");
  const std::int64_t seqs = std::ssize(requests);
  const auto check_length = [&](const char* name, std::size_t length) {
    if (length == requests.size()) return;
    check.fail(name, " has ", length, " items, but must have one for each of ", seqs, " requests");
  };
  check_length("query_lens", query_lens.size());
  if (!drafts.empty()) check_length("drafts", drafts.size());
  const auto drafts_of = [&](std::int64_t seq) { return drafts.empty() ? 0 : drafts[seq]; };

  std::int64_t tokens = 0;
  std::unordered_set<std::int64_t> seen;
  for (std::int64_t seq = 0; seq < seqs; ++seq) {
    const std::int64_t length = query_lens[seq];
    if (length == 0) continue;
    const std::int64_t request = requests[seq];
    const Lease& lease = impl_->lease_of(check, request);
    if (!seen.insert(request).second) check.fail("requests holds ", request, " twice");
    const cache::StateLease& state = lease.state;
    check.range({"query_lens", seq}, length, 0,
                state.has_working_slots() ? impl_->room(lease) - state.stepped() : 0,
                "the room that is reserved");
    if (state.stepped() > 0 && drafts_of(seq) != length) {
      check.fail("request ", request, " has a step that is not committed; only drafts may follow");
    }
    check.range({"drafts", seq}, drafts_of(seq), 0,
                std::min(impl_->options.speculate - state.drafts(), state.stepped() + length - 1),
                "since a step needs one real token, followed by at most `speculate` drafts");
    tokens += length;
  }
  check.range("the sum of query_lens", tokens, 0, kMaxTokens);

  StateStep step{.state_slots = std::vector<Id>(seqs, kNone),
                 .has_state = std::vector<std::uint8_t>(seqs),
                 .save_slots = std::vector<Id>(tokens, kNone)};
  std::span<Id> save_slots = step.save_slots;
  for (std::int64_t seq = 0; seq < seqs; ++seq) {
    if (query_lens[seq] == 0) continue;
    Lease& lease = impl_->lease_of(check, requests[seq]);
    const Id start = lease.state.latest();
    step.has_state[seq] = start != kNone;
    step.state_slots[seq] = start != kNone ? start : lease.state.any_slot();
    lease.state.step(impl_->store, lease.committed, impl_->snapshot_period(), drafts_of(seq),
                     save_slots.first(query_lens[seq]));
    save_slots = save_slots.subspan(query_lens[seq]);
  }
  return step;
}

void BlockPool::commit(std::int64_t request, Tokens tokens) {
  const Check check("commit");
  Lease& lease = impl_->lease_of(check, request);
  cache::StateLease& state = lease.state;
  const std::int64_t count = std::ssize(tokens);
  check.range("the number of tokens", count, 0, impl_->room(lease), "the room that is reserved");
  if (impl_->is_hybrid()) {
    check.range("the number of tokens", count, state.stepped() - state.drafts(), state.stepped(),
                "the tokens given to state_step, without or with their drafts");
  }
  if (impl_->options.prefix_cache) impl_->publish(lease, tokens);
  if (state.stepped() > 0) {
    state.commit(impl_->store, lease.committed, count, impl_->snapshot_period(), lease.path);
  }
  lease.committed += count;
}

std::int64_t BlockPool::truncate(std::int64_t request, std::int64_t n) {
  const Check check("truncate");
  Lease& lease = impl_->lease_of(check, request);
  check.range("n", n, lease.released * impl_->block_size(), lease.committed,
              "the committed tokens that have not been released");
  const std::int64_t kept = impl_->resume_point(lease, n);
  const bool keeps_state = kept == lease.committed && lease.state.stepped() == 0;
  impl_->shrink(lease, kept);
  if (!keeps_state) lease.state.restart(impl_->store, impl_->state_after(lease.path));
  return kept;
}

void BlockPool::release_before(std::int64_t request, std::int64_t n) {
  const Check check("release_before");
  Lease& lease = impl_->lease_of(check, request);
  check.range("n", n, 0, lease.committed, "the number of committed tokens");
  while (lease.released < n / impl_->block_size()) impl_->give_back(lease, lease.released++);
}

void BlockPool::free(std::int64_t request) {
  Lease& lease = impl_->lease_of(Check("free"), request);
  impl_->shrink(lease, 0);
  lease.state.free(impl_->store);
  impl_->store.tree.release(lease.root);
  impl_->leases.erase(request);
}

BlockTable BlockPool::table(std::span<const std::int64_t> requests) const {
  const Check check("table");
  std::int64_t columns = 0;
  for (const std::int64_t request : requests) {
    columns = std::max(columns, std::ssize(impl_->lease_of(check, request).blocks));
  }
  check.range("the number of requests", std::ssize(requests), 0,
              kMaxBlocks / std::max<std::int64_t>(columns * impl_->layout.split(), 1),
              "for rows as long as the longest's");
  std::vector<Id> blocks(requests.size() * columns, kNone);
  for (std::int64_t row = 0; const std::int64_t request : requests) {
    std::ranges::copy(impl_->leases.at(request).blocks, blocks.begin() + (columns * row++));
  }
  return impl_->layout.expand({blocks.data(), DType::kInt32, {std::ssize(requests), columns}});
}

std::int64_t BlockPool::free_blocks() const { return impl_->store.blocks.available(); }

std::int64_t BlockPool::free_state_slots() const { return impl_->store.states.available(); }

void detail::PoolAccess::grow(BlockPool& pool, std::int64_t kv_blocks, std::int64_t state_slots) {
  const Check check("grow");
  BlockPool::Impl& impl = *pool.impl_;
  const CacheLayout& old = impl.layout;
  check.range("kv_blocks", kv_blocks, old.kv_blocks(), kMaxBlocks);
  check.range("state_slots", state_slots, impl.options.state_slots,
              impl.is_hybrid() ? kMaxStateSlots : 0);
  impl.layout = CacheLayout(kv_blocks, old.kv_block_size(), old.kernel_block_size(), old.shared());
  impl.options.state_slots = state_slots;
  impl.store.blocks.grow(kv_blocks);
  impl.store.states.grow(state_slots);
}

std::pair<std::int64_t, std::int64_t> detail::PoolAccess::touched(const BlockPool& pool) {
  const cache::Store& store = pool.impl_->store;
  return {store.blocks.touched() * pool.impl_->layout.split(), store.states.touched()};
}

void detail::PoolAccess::collide_hashes(BlockPool& pool) {
  pool.impl_->store.tree.collide_hashes();
}

}  // namespace octavo
