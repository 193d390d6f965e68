#include "octavo/block_pool.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"
#include "octavo/limits.h"

namespace octavo {
namespace {

auto& lease_of(const Check& check, auto& leases, std::int64_t request) {
  const auto found = leases.find(request);
  if (found == leases.end()) check.fail("request ", request, " is not in the pool; admit it first");
  return found->second;
}

}  // namespace

std::int64_t BlockPool::admit(std::int64_t request, std::span<const std::int64_t> tokens) {
  const Check check("admit");
  check.range("the number of tokens", std::ssize(tokens), 1, kMaxKvLen);
  const auto [lease, is_new] = leases_.try_emplace(request);
  if (!is_new) check.fail("request ", request, " is in the pool already; free it first");
  return lease->second.committed;
}

bool BlockPool::reserve(std::int64_t request, std::int64_t n) {
  const Check check("reserve");
  Lease& lease = lease_of(check, leases_, request);
  check.range("n", n, 0, kMaxKvLen - lease.committed);
  const std::int64_t needed = ceil_div(lease.committed + n, layout_.kv_block_size());
  if (needed - std::ssize(lease.blocks) > free_blocks()) return false;
  while (std::ssize(lease.blocks) < needed) {
    if (returned_.empty()) returned_.push_back(first_fresh_++);
    lease.blocks.push_back(returned_.back());
    returned_.pop_back();
  }
  return true;
}

void BlockPool::commit(std::int64_t request, std::span<const std::int64_t> tokens) {
  const Check check("commit");
  Lease& lease = lease_of(check, leases_, request);
  const std::int64_t room = (std::ssize(lease.blocks) * layout_.kv_block_size()) - lease.committed;
  check.range("the number of tokens", std::ssize(tokens), 0, room, "the room that is reserved");
  lease.committed += std::ssize(tokens);
}

void BlockPool::truncate(std::int64_t request, std::int64_t n) {
  const Check check("truncate");
  Lease& lease = lease_of(check, leases_, request);
  check.range("n", n, lease.released * layout_.kv_block_size(), lease.committed,
              "the committed tokens that have not been released");
  shrink(lease, n);
}

void BlockPool::release_before(std::int64_t request, std::int64_t n) {
  const Check check("release_before");
  Lease& lease = lease_of(check, leases_, request);
  check.range("n", n, 0, lease.committed, "the number of committed tokens");
  for (; lease.released < n / layout_.kv_block_size(); ++lease.released) {
    returned_.push_back(std::exchange(lease.blocks[lease.released],
                                      static_cast<std::int32_t>(layout_.pad_block())));
  }
}

void BlockPool::free(std::int64_t request) {
  shrink(lease_of(Check("free"), leases_, request), 0);
  leases_.erase(request);
}

BlockTable BlockPool::table(std::span<const std::int64_t> requests) const {
  const Check check("table");
  BlockTable table{.rows = std::ssize(requests), .columns = 0, .pages = {}};
  for (const std::int64_t request : requests) {
    table.columns =
        std::max<std::int64_t>(table.columns, std::ssize(lease_of(check, leases_, request).blocks));
  }
  table.pages.assign(table.rows * table.columns, static_cast<std::int32_t>(layout_.pad_block()));
  auto row = table.pages.begin();
  for (const std::int64_t request : requests) {
    const auto& blocks = leases_.at(request).blocks;
    std::copy(blocks.begin(), blocks.end(), row);
    row += table.columns;
  }
  return table;
}

std::int64_t BlockPool::free_blocks() const {
  return layout_.kv_blocks() - first_fresh_ + std::ssize(returned_);
}

void BlockPool::shrink(Lease& lease, std::int64_t tokens) {
  const std::int64_t kept = ceil_div(tokens, layout_.kv_block_size());
  returned_.insert(returned_.end(), lease.blocks.rbegin(),
                   lease.blocks.rend() - std::max(kept, lease.released));
  lease.blocks.resize(kept);
  lease.committed = tokens;
}

}  // namespace octavo
