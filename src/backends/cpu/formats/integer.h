// The CPU's writer and readers of "int8" and "k8v4".
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/rotation.h"
#include "formats/integer.h"

namespace octavo::cpu::OCTAVO_TARGET {

/// Rows of codes, each with a scale after it. In the cache, Code is Int8 or Nibbles.
template <class Code>
struct ScaledRows {
  static constexpr int kEach = kChannelsIn<Code>;
  static constexpr int kBits = 8 / kEach;

  static int bytes(int channels) { return bytes_of_row<Code>(channels) + sizeof(float); }

  static float scale_of(const Rows& rows, int row) {
    float scale = 0;
    std::memcpy(&scale, row_of<std::byte>(rows, row) + bytes_of_row<Code>(rows.channels),
                sizeof scale);
    return scale;
  }

  template <class T>
  static void write(const std::byte* from, float scale, std::byte* to, int count, int /*latent*/) {
    using Codes = formats::IntegerCodes<kBits>;
    float row[kMaxHeadDim];
    rotate<T>(from, 1 / static_cast<float>(formats::Rotation::block(count)), row, count);
    const float largest = largest_magnitude(row, count);
    int negatives = 0;
    for (int i = 0; i < count; ++i) negatives += int{row[i] == -largest};
    const float step = Codes::scale_for(largest, negatives > 0, [&](float trial) {
      std::int32_t total = 0;
      for (int i = 0; i < count; ++i) total += Codes::error_of(row[i], trial);
      return total;
    });
    for (int i = 0; i < count / kEach; ++i) {
      std::uint32_t bits = Codes::code_of(row[i * kEach], step);
      if constexpr (kEach == 2) bits |= Codes::code_of(row[(2 * i) + 1], step) << kBits;
      to[i] = static_cast<std::byte>(bits);
    }
    const float stored = step / scale;
    std::memcpy(to + (count / kEach), &stored, sizeof stored);
  }

  /// Widens rows to floats, still rotated. It is for instruction sets that multiply no integers.
  static void read(const Rows& rows, float* __restrict staged, int stride) {
    const int bytes = rows.channels / kEach;
    for (int row = 0; row < rows.count; ++row, staged += stride) {
      const auto* codes = row_of<std::int8_t>(rows, row);
      const float scale = scale_of(rows, row);
      for (int i = 0; i < bytes; ++i) {
        unroll<kEach>([&](int part) {
          const auto on_top = static_cast<std::int8_t>(codes[i] << (8 - ((part + 1) * kBits)));
          staged[(i * kEach) + part] = static_cast<float>(on_top >> (8 - kBits)) * scale;
        });
      }
    }
  }
};

template <KvFormat kFormat, class Code>
struct IntegerFormat {
  static constexpr KvFormat kId = kFormat;
};

using Int8Format = IntegerFormat<KvFormat::kInt8, Int8>;
using K8V4Format = IntegerFormat<KvFormat::kK8V4, Nibbles>;

#ifdef OCTAVO_INTEGER_DOT
/// The parts of Products that multiply codes as integers. isa/integers.cpp has them.
struct IntegerScores {
  template <class T>
  static void stage_queries(const Rows& queries, float* staged, int stride);

  static void pack_narrow(const Rows& queries, int width, float* packed);
  static void score_narrow(const float* packed, int rows, const Rows& keys, float scale,
                           float* scores, Prefetcher& ahead);

  static void stage_keys(const Rows& keys, float* staged, int stride);
  static void pack_wide(const Rows& queries, int width, float* packed);
  static void score_wide(const float* packed, int rows, const Rows& keys, float scale,
                         float* scores, Prefetcher& ahead);
};

template <class Code>
struct IntegerValues {
  static void accumulate(const Weights& weights, const Rows& values, const float* rescale,
                         float* sums, int stride, Prefetcher& ahead);
  static bool are_finite(const Rows& values);
};
#endif

}  // namespace octavo::cpu::OCTAVO_TARGET
