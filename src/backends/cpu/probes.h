// For the benchmark: loops that only touch memory or only multiply, which give a kernel's limit.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace octavo::cpu {

/// Each returns a sum, so that its work cannot be optimized away.
struct Probes {
  float (*multiply_float32)(float x, std::int64_t flops);
  float (*multiply_bfloat16)(float x, std::int64_t flops);
};

/// Does this many flops on registers and on all threads, as fast as the dtype can be multiplied.
void multiply_registers(std::int64_t flops, bool bfloat16);

/// Moves the memory that a kernel must move, on all threads, and computes nothing.
///
/// Memory is cut into layers, and a layer into pieces, such as pages or rows. Each call takes the
/// next layer and the next list of pieces, and touches those pieces a cache line apart.
class MemoryProbe {
 public:
  /// How each thread walks its share of a list. The fastest way depends on the processor and on
  /// the size of a piece.
  struct Pace {
    int streams;      ///< The pieces that it walks at once: 4 or 8.
    int lines_ahead;  ///< How far ahead it prefetches in each stream, or 0 for not at all.
  };

  MemoryProbe(std::span<std::uint8_t> memory, std::int64_t layer_bytes, std::int64_t piece_bytes,
              std::vector<std::vector<std::int64_t>> lists);

  /// Returns the sum of the bytes that it touched.
  std::uint64_t read(Pace pace);
  /// Flips the lowest bit of each byte that it touches, so that every line is written back.
  void update(Pace pace);

 private:
  template <bool kUpdate>
  std::uint64_t touch(Pace pace);

  std::span<std::uint8_t> memory_;
  std::int64_t layer_bytes_;
  std::int64_t piece_bytes_;
  std::vector<std::vector<std::int64_t>> lists_;
  std::int64_t calls_ = 0;
};

}  // namespace octavo::cpu
