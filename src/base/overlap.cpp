#include "base/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "base/access.h"
#include "base/arithmetic.h"

namespace octavo {
namespace {

// The byte offsets `stride * x` for x in [0, last].
struct Axis {
  std::int64_t stride = 0;
  std::int64_t last = 0;
};

// The set of byte offsets that are a sum of one offset from each axis. Axes are kept in order of
// falling stride.
class Lattice {
 public:
  void add(Axis axis) {
    reach_ += axis.stride * axis.last;
    if (axis.stride == 0 || axis.last == 0) return;
    auto* at = axes_.data();
    while (at->stride > axis.stride) ++at;
    if (at->stride == axis.stride) {
      at->last += axis.last;
      return;
    }
    std::copy_backward(at, &axes_[count_], &axes_[count_ + 1]);
    *at = axis;
    ++count_;
  }

  // Adds the bytes of a view, counted from its lowest.
  void add(const View& view) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] > 1)
        add({.stride = std::abs(stride_bytes(view, axis)), .last = view.shape[axis] - 1});
    }
    add({.stride = 1, .last = dtype_size(view.dtype) - 1});
  }

  // For an offset from 0 to the largest.
  bool may_contain(std::int64_t offset) { return search(0, offset, reach_); }

 private:
  // Whether the axes from `axis` on can sum to `offset`. Ordinary layouts leave a few candidates on
  // each axis. With contrived strides the budget runs out, and the answer is true.
  bool search(int axis, std::int64_t offset, std::int64_t reach) {
    if (axis == count_) return true;
    const auto [stride, last] = axes_[axis];
    const std::int64_t rest = reach - (stride * last);
    const std::int64_t low = ceil_div(std::max<std::int64_t>(offset - rest, 0), stride);
    for (std::int64_t x = low; x <= std::min(last, offset / stride); ++x) {
      if (--budget_ < 0 || search(axis + 1, offset - (x * stride), rest)) return true;
    }
    return false;
  }

  std::array<Axis, (2 * kMaxRank) + 2> axes_{};
  int count_ = 0;
  std::int64_t reach_ = 0;
  int budget_ = 1 << 20;
};

bool is_empty(const View& view) {
  return view.rank == 0 || std::count(view.shape.begin(), view.shape.begin() + view.rank, 0) > 0;
}

// The addresses of a view's lowest and highest bytes.
struct Extent {
  explicit Extent(const View& view)
      : lowest(static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(view.data))),
        highest(lowest) {
    const int size = dtype_size(view.dtype);
    for (int axis = 0; axis < view.rank; ++axis) {
      const std::int64_t reach = view.strides[axis] * (view.shape[axis] - 1) * size;
      (reach < 0 ? lowest : highest) += reach;
    }
    highest += size - 1;
  }

  std::int64_t lowest;
  std::int64_t highest;
};

}  // namespace

// The views share a byte if `lowest_a + x = highest_b - y` for an offset x of a and an offset y of
// b; a view's offsets are the same whether counted from its lowest byte or from its highest. So the
// test is whether `highest_b - lowest_a` is a sum of one offset of each view.
bool overlaps(const View& a, const View& b) {
  if (is_empty(b) || is_empty(a)) return false;
  const Extent of_a(a);
  const Extent of_b(b);
  if (of_a.highest < of_b.lowest || of_b.highest < of_a.lowest) return false;
  Lattice offsets;
  offsets.add(a);
  offsets.add(b);
  return offsets.may_contain(of_b.highest - of_a.lowest);
}

// No two elements coincide if each stride exceeds the span of the axes with smaller strides.
bool overlaps_itself(const View& view) {
  if (is_empty(view)) return false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    std::int64_t reach = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (other != axis && std::abs(view.strides[other]) <= std::abs(view.strides[axis])) {
        reach += std::abs(view.strides[other]) * (view.shape[other] - 1);
      }
    }
    if (std::abs(view.strides[axis]) <= reach) return true;
  }
  return false;
}

}  // namespace octavo
