// Hands the blocks of a KV cache, and the slots of a pool of recurrent states, out to requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "octavo/cache_layout.h"

namespace octavo {

namespace detail {
struct PoolAccess;
}

/// Names whatever besides the tokens decides a request's keys and values, or who may read them: an
/// adapter, an image, a tenant. Requests with different salts share no block and no state.
using Salt = std::optional<std::string_view>;
inline constexpr std::int64_t kMaxSaltBytes = 4096;

struct PoolOptions {
  /// Keep full blocks for later requests that start with the same tokens. The cached prefix that
  /// such a request resumes from is called a hit.
  bool prefix_cache = false;
  /// How many keys a query sees, its own included. A hit needs and holds only the blocks in the
  /// next query's window.
  std::optional<std::int64_t> window = std::nullopt;
  /// The size of a hybrid model's state pool. A hit then ends where a state was saved.
  std::int64_t state_slots = 0;
  /// The most draft tokens between two commits. A request works in 1 + speculate state slots.
  std::int64_t speculate = 0;
};

/// The recurrent kernels' arguments of the same names, for one step.
struct StateStep {
  std::vector<std::int32_t> state_slots;  ///< [seqs]
  std::vector<std::uint8_t> has_state;    ///< [seqs]
  std::vector<std::int32_t> save_slots;   ///< [tokens]
};

/// What the caller of `fork` must copy, in every layer, before the parent or the child steps again.
struct ForkCopies {
  struct Copy {
    std::int32_t from;
    std::int32_t to;
  };
  std::vector<Copy> pages;   ///< The pages with the tokens after the last full block.
  std::vector<Copy> states;  ///< The slot of a hybrid's state, unless no token is committed.
};

/// A request is any integer of the caller's choice. A call that is refused changes nothing.
/// One thread at a time may use a pool.
///
/// A block or slot that a request may write is never shared with another request or a later hit.
class BlockPool {
 public:
  explicit BlockPool(const CacheLayout& layout, const PoolOptions& options = {});
  BlockPool(BlockPool&&) noexcept;
  BlockPool& operator=(BlockPool&&) noexcept;
  ~BlockPool();

  /// What admit would return. It changes nothing, not even the order of eviction.
  [[nodiscard]] std::int64_t lookup(std::span<const std::int64_t> tokens,
                                    std::optional<std::int64_t> limit = std::nullopt,
                                    Salt salt = std::nullopt) const;

  /// The longest hit that all of a model's pools can resume from. Pass it as `limit` to each pool's
  /// admit. The minimum of the pools' lookups would not do: a pool with a window or with states may
  /// be able to resume from a long prefix but not from a shorter one.
  [[nodiscard]] static std::int64_t lookup_all(std::span<const BlockPool* const> pools,
                                               std::span<const std::int64_t> tokens,
                                               std::optional<std::int64_t> limit = std::nullopt,
                                               Salt salt = std::nullopt);

  /// Registers a request with its prompt, and returns how many of those tokens are cached, and so
  /// count as committed: whole KV blocks, at most `limit` tokens, and never the last token.
  /// @throws std::invalid_argument if the prompt is empty.
  std::int64_t admit(std::int64_t request, std::span<const std::int64_t> tokens,
                     std::optional<std::int64_t> limit = std::nullopt, Salt salt = std::nullopt);

  /// Registers `child` with the parent's salt and committed tokens, with or without a prefix cache.
  /// The two share the full blocks. The child gets its own last block, if that is partly filled,
  /// and its own state slots.
  /// @return Nothing if the pool lacks these; it then takes and evicts nothing.
  /// @throws std::invalid_argument if the parent has a `state_step` that is not committed.
  [[nodiscard]] std::optional<ForkCopies> fork(std::int64_t parent, std::int64_t child);

  /// Makes room for n tokens after the committed ones; the first call also takes the request's
  /// state slots. If the pool cannot do both, it returns false, and takes and evicts nothing.
  [[nodiscard]] bool reserve(std::int64_t request, std::int64_t n);

  /// Says where each request's state is read and saved in a step, in room that was reserved.
  /// It never runs out of slots. A step that follows another with no commit must be all drafts.
  /// @param query_lens  [seqs]; 0 makes a sequence padding.
  /// @param drafts      [seqs], or empty for none: how many of the last tokens may be rejected.
  StateStep state_step(std::span<const std::int64_t> requests,
                       std::span<const std::int64_t> query_lens,
                       std::span<const std::int64_t> drafts = {});

  /// Records that these tokens now follow the committed ones, in room that was reserved. Later
  /// requests may read them at once, so every layer must have stored them. With state slots, pass
  /// the tokens of all steps since the last commit, without the rejected drafts.
  void commit(std::int64_t request, std::span<const std::int64_t> tokens);

  /// Keeps at most the first n committed tokens, and takes back the blocks after them.
  /// @return How many are kept. Fewer than n if another request shares the block that n would cut,
  ///         or if no state is saved at n; the caller computes the others again.
  std::int64_t truncate(std::int64_t request, std::int64_t n);

  /// Takes back the blocks that lie wholly before position n, which a window has left behind. Their
  /// entries in the table become the pad block.
  void release_before(std::int64_t request, std::int64_t n);

  /// Forgets the request, and takes back its blocks and slots.
  void free(std::int64_t request);

  /// One row of page ids per request, filled up with the layout's pad block.
  [[nodiscard]] BlockTable table(std::span<const std::int64_t> requests) const;

  /// The KV blocks and the state slots that no request holds, cached ones included.
  [[nodiscard]] std::int64_t free_blocks() const;
  [[nodiscard]] std::int64_t free_state_slots() const;

 private:
  friend detail::PoolAccess;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace octavo
