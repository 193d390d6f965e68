// Reads the arrays of a Scan as floats, for one head and a few tokens at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/recurrent_kernels.h"
#include "base/access.h"
#include "base/arithmetic.h"

namespace octavo::cpu {

/// The rows of `view[token:, head]`.
inline RowsAhead rows_ahead(const View& view, std::int64_t token, std::int64_t head) {
  return {.first = reinterpret_cast<std::uintptr_t>(address(view, token, head)),
          .stride = stride_bytes(view, 0),
          .bytes = dtype_size(view.dtype) * (view.rank == 3 ? view.shape[2] : 1)};
}

/// An array of [tokens, heads] or [tokens, heads, channels].
class ScanInput {
 public:
  explicit ScanInput(const View& view) : view_(view), widen_(kernels_for(view.dtype).widen) {}

  /// Reads `view[first + t, head]` into the number `field` of each token t.
  void read(std::int64_t first, std::int64_t head, std::span<ScanToken> tokens,
            float ScanToken::* field) const {
    const std::byte* const from = address(view_, first, head);
    const std::ptrdiff_t stride = stride_bytes(view_, 0);
    for (std::ptrdiff_t t = 0; t < std::ssize(tokens); ++t)
      tokens[t].*field = number_at(from + (t * stride));
  }

  /// The same for an array, which it pads.
  void read(std::int64_t first, std::int64_t head, std::span<ScanToken> tokens,
            float* ScanToken::* field) const {
    const std::byte* const from = address(view_, first, head);
    const std::ptrdiff_t stride = stride_bytes(view_, 0);
    const auto channels = static_cast<int>(view_.shape[2]);
    for (std::ptrdiff_t t = 0; t < std::ssize(tokens); ++t) {
      float* const to = tokens[t].*field;
      widen_(from + (t * stride), to, channels);
      std::fill(to + channels, to + round_up(channels, kTokenPadding), 0.0F);
    }
  }

  /// `view[i]`.
  [[nodiscard]] float at(std::int64_t i) const { return number_at(address(view_, i)); }

 private:
  // A vector kernel takes many times as long over a single number.
  [[nodiscard]] float number_at(const std::byte* from) const {
    if (view_.dtype == DType::kFloat32) return *reinterpret_cast<const float*>(from);
    if (view_.dtype == DType::kBFloat16)
      return std::bit_cast<float>(std::uint32_t{*reinterpret_cast<const std::uint16_t*>(from)}
                                  << 16);
    float value = 0;
    widen_(from, &value, 1);
    return value;
  }

  const View& view_;
  decltype(Kernels::widen) widen_;
};

}  // namespace octavo::cpu
