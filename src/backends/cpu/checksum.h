// For the runner, which must notice a write to a model's weights that torch has not counted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace octavo::cpu {

using Bytes = std::span<const std::byte>;

/// A 64-bit hash of the arrays' contents and order, at about the speed of memory. The threads do
/// not affect it. Of an array with more than `most_bytes`, it reads only about that many, in evenly
/// spread pieces of 64.
std::uint64_t checksum(std::span<const Bytes> arrays, std::int64_t most_bytes);

/// Hashes two words at a position. Sums of such hashes can be taken in any order.
inline std::uint64_t hash_at(std::uint64_t position, std::uint64_t a, std::uint64_t b) {
  // As in wyhash: mask each word with a key, multiply, and fold the product's halves together.
  constexpr std::uint64_t kKeyA = 0x9E3779B97F4A7C15;
  constexpr std::uint64_t kKeyB = 0xC2B2AE3D27D4EB4F;
  const auto product =
      static_cast<__uint128_t>(a ^ ((position + 1) * kKeyA)) * (b ^ ((position + 1) * kKeyB));
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
}

}  // namespace octavo::cpu
