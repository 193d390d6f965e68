// One rank's share of each sequence's keys, for context parallelism.
#pragma once

#include <algorithm>
#include <cstdint>

namespace octavo {

/// Runs of `interleave` positions go to the `world` ranks in turn. A rank's cache and table hold
/// its own keys back to back. Lengths, ranges and indices still count all keys.
struct Shard {
  std::int64_t rank = 0;
  std::int64_t world = 1;
  /// A divisor of the block size.
  std::int64_t interleave = 1;

  /// How many of the first `length` positions are this rank's. For a position that it owns, that is
  /// also where it lies in the rank's cache.
  [[nodiscard]] constexpr std::int64_t local(std::int64_t length) const {
    if (world == 1) return length;
    const std::int64_t round = interleave * world;
    const std::int64_t rest = std::max<std::int64_t>((length % round) - (rank * interleave), 0);
    return (length / round * interleave) + (rest < interleave ? rest : interleave);
  }

  /// Whether this rank stores the key at `position`.
  [[nodiscard]] constexpr bool owns(std::int64_t position) const {
    return world == 1 || position / interleave % world == rank;
  }

  /// The position of the rank's key number `key`.
  [[nodiscard]] constexpr std::int64_t position(std::int64_t key) const {
    if (world == 1) return key;
    return (((key / interleave * world) + rank) * interleave) + (key % interleave);
  }
};

}  // namespace octavo
