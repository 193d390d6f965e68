// The one way in which two results of a row are joined, and the one way in which a row ends.
// Workers and the merge both come here, so it does not matter to the bits who folds.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/kernel.h"

namespace octavo::cuda {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// Its maximum is finite, so that the difference of two is no NaN. Its values are zeros.
OCTAVO_DEVICE Normalizer no_keys() { return {.max = -FLT_MAX, .sum = 0}; }

/// Those of a thread's rows.
template <int kRows>
struct Normalizers {
  OCTAVO_DEVICE void clear() {
    OCTAVO_UNROLL
    for (Normalizer& normalizer : at) normalizer = no_keys();
  }

  Normalizer at[kRows];
};

struct Blend {
  /// Makes `total` take in the keys of `part`.
  OCTAVO_DEVICE Blend(Normalizer& total, Normalizer part) {
    const float top = fmaxf(total.max, part.max);
    of_total = ptx::exp2((total.max - top) * kLog2E);
    of_part = ptx::exp2((part.max - top) * kLog2E);
    total = {.max = top, .sum = (*this)(total.sum, part.sum)};
  }

  OCTAVO_DEVICE float operator()(float total, float part) const {
    return fmaf(total, of_total, part * of_part);
  }

  float of_total;
  float of_part;
};

/// What turns a live row's sums into its output, once all of its segments are folded.
class Ending {
 public:
  /// `writes_lse` is for one of the threads that hold the row.
  OCTAVO_DEVICE Ending(const Output& output, std::int64_t token, int kv_head, int head,
                       Normalizer total, bool writes_lse)
      : row_(address(output.out, token, head)), dtype_(output.out.dtype), empty_(total.sum == 0) {
    const float sink = output.sinks[head];
    gain_ = output.v_scale[kv_head];
    if (sink != -INFINITY) gain_ *= Blend(total, {.max = sink, .sum = 1}).of_total;
    gain_ /= total.sum;
    if (!writes_lse || output.lse.rank == 0) return;
    float_at(output.lse, token, head) = empty_ ? sink : total.max + logf(total.sum);
  }

  /// `each_pair(put)` calls `put(further, sum, next sum)` for even channels `first + further`.
  template <class EachPair>
  OCTAVO_DEVICE void write(int first, const EachPair& each_pair) const {
    if (dtype_ == DType::kBFloat16) return write_as<DType::kBFloat16>(first, each_pair);
    if (dtype_ == DType::kFloat16) return write_as<DType::kFloat16>(first, each_pair);
    write_as<DType::kFloat32>(first, each_pair);
  }

 private:
  template <DType kType, class EachPair>
  OCTAVO_DEVICE void write_as(int first, const EachPair& each_pair) const {
    constexpr int kBytes = kType == DType::kFloat32 ? 4 : 2;
    std::byte* const to = row_ + (first * kBytes);
    each_pair([&](int further, float sum, float next) {
      // Adding zero makes -0 into 0, as folding a segment without keys would.
      const Pair pair{{empty_ ? 0 : fmaf(sum, gain_, 0.0F), empty_ ? 0 : fmaf(next, gain_, 0.0F)}};
      if constexpr (kType == DType::kFloat32) {
        ptx::store(to + (further * kBytes), pair);
      } else {
        ptx::store(to + (further * kBytes), ptx::pack<kType>(pair.at[0], pair.at[1]));
      }
    });
  }

  std::byte* row_;
  DType dtype_;
  bool empty_;
  float gain_;
};

}  // namespace octavo::cuda
