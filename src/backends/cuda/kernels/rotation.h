// The rotation of the integer formats, as formats/integer.h defines it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/kernels/kernel.h"
#include "formats/integer.h"

namespace octavo::cuda {

/// A lane's four channels of a row. A warp holds a piece of kChannels, and so whole blocks.
struct RowPiece {
  static constexpr int kChannels = 4 * kLanes;
  static_assert(kChannels == formats::Rotation::kLargestBlock);

  /// Of the piece from channel `start` on. Past the row's `count` channels, it is zeros.
  OCTAVO_DEVICE RowPiece(const std::byte* row, DType dtype, int start, int count)
      : first(start + (4 * lane_index())), channels(count) {
    if (!is_live()) return;
    const std::byte* const from = row + (first * dtype_size(dtype));
    if (dtype == DType::kFloat32) {
      values = ptx::load<Floats>(from);
      return;
    }
    const auto halves = ptx::load<std::uint64_t>(from);
    OCTAVO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto bits = static_cast<std::uint32_t>(halves >> (16 * i));
      values.at[i] = dtype == DType::kBFloat16 ? ptx::widen<DType::kBFloat16>(bits)
                                               : ptx::widen<DType::kFloat16>(bits);
    }
  }

  [[nodiscard]] OCTAVO_DEVICE bool is_live() const { return first < channels; }

  OCTAVO_DEVICE void store(std::byte* row, DType dtype) const {
    if (!is_live()) return;
    std::byte* const to = row + (first * dtype_size(dtype));
    if (dtype == DType::kFloat32) return ptx::store(to, values);
    const auto two = [&](int i) -> std::uint64_t {
      return dtype == DType::kBFloat16 ? ptx::pack<DType::kBFloat16>(values.at[i], values.at[i + 1])
                                       : ptx::pack<DType::kFloat16>(values.at[i], values.at[i + 1]);
    };
    ptx::store(to, two(0) | (two(2) << 32));
  }

  /// Multiplies by S, and by `factor`.
  OCTAVO_DEVICE void flip_signs(float factor) {
    OCTAVO_UNROLL
    for (int i = 0; i < 4; ++i) values.at[i] *= formats::Rotation::sign(first + i) * factor;
  }

  /// Multiplies by H, with the butterflies in the CPU's order. The whole warp calls this.
  OCTAVO_DEVICE void hadamard() {
    const auto [a, b, c, d] = values.at;
    values = {{(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)}};
    for (int apart = 1; 4 * apart < formats::Rotation::block(channels); apart *= 2) {
      OCTAVO_UNROLL
      for (float& value : values.at)
        value = ptx::shuffle_xor(value, apart) + ((lane_index() & apart) != 0 ? -value : value);
    }
  }

  int first;
  int channels;
  Floats values = {};
};

}  // namespace octavo::cuda
