// Hands the pages of a KV cache out to requests.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "octavo/cache_layout.h"

namespace octavo {

/// A row-major [rows, columns] table of page ids.
struct BlockTable {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<std::int32_t> pages;
};

/// A request is any integer of the caller's choice. A call that throws changes nothing.
/// One thread at a time may use a pool.
class BlockPool {
 public:
  explicit BlockPool(const CacheLayout& layout) : layout_(layout) {}

  /// Registers a request with its prompt, and returns how many of those tokens are in the cache
  /// already. No page is shared between requests, so that is 0.
  /// @throws std::invalid_argument if the prompt is empty.
  std::int64_t admit(std::int64_t request, std::span<const std::int64_t> tokens);

  /// Makes room for n tokens after the committed ones. If the pool cannot, it takes no page.
  [[nodiscard]] bool reserve(std::int64_t request, std::int64_t n);

  /// Records that these tokens now follow the committed ones, in room that was reserved.
  void commit(std::int64_t request, std::span<const std::int64_t> tokens);

  /// Keeps the first n committed tokens, and takes back the pages after them.
  void truncate(std::int64_t request, std::int64_t n);

  /// Takes back the pages that lie wholly before position n, which a window has left behind. Their
  /// entries in the table become the pad block.
  void release_before(std::int64_t request, std::int64_t n);

  /// Forgets the request, and takes back its pages.
  void free(std::int64_t request);

  /// One row per request, filled up with the layout's pad block.
  [[nodiscard]] BlockTable table(std::span<const std::int64_t> requests) const;

  [[nodiscard]] std::int64_t free_blocks() const;

 private:
  struct Lease {
    std::vector<std::int32_t> blocks;
    std::int64_t committed = 0;
    std::int64_t released = 0;  // Leading blocks that have gone back.
  };

  void shrink(Lease& lease, std::int64_t tokens);

  CacheLayout layout_;
  std::unordered_map<std::int64_t, Lease> leases_;
  // Returned blocks go out again before fresh ones, so that unused memory stays untouched.
  std::vector<std::int32_t> returned_;
  std::int32_t first_fresh_ = 0;
};

}  // namespace octavo
