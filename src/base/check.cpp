#include "base/check.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string>

#include "base/overlap.h"

namespace octavo {
namespace {

// Above any real address space, and low enough for sums of offsets to stay within 64 bits.
constexpr double kMaxSpanBytes = 0x1p57;

std::string tuple(const std::array<std::int64_t, kMaxRank>& values, int rank) {
  std::string text;
  for (const std::int64_t value : std::span(values).first(rank)) {
    text += (text.empty() ? "" : ", ") + std::to_string(value);
  }
  return '[' + text + ']';
}

std::string tuple(std::initializer_list<Dim> dims) {
  std::string text;
  for (const Dim& dim : dims) {
    text += (text.empty() ? "" : ", ") + std::string(dim.name);
    if (dim.size == Dim::kAny) continue;
    if (dim.rule != Dim::Rule::kExactly) text += dim.rule == Dim::Rule::kAtLeast ? '>' : '<';
    text += '=' + std::to_string(dim.size);
  }
  return '[' + text + ']';
}

bool admits(const Dim& dim, std::int64_t size) {
  if (dim.size == Dim::kAny) return size >= 0;
  if (dim.rule == Dim::Rule::kAtMost) return size >= 0 && size <= dim.size;
  return dim.rule == Dim::Rule::kAtLeast ? size >= dim.size : size == dim.size;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, Name name) {
  stream << name.text;
  return name.index < 0 ? stream : stream << '[' << name.index << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << dtype_name(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.cuda_index : stream << "the CPU";
}

void Check::range(Name name, std::int64_t value, std::int64_t low, std::int64_t high,
                  std::string_view bound) const {
  if (value >= low && value <= high) return;
  fail(name, " is ", value, ", but must be from ", low, " to ", high, bound.empty() ? "" : ", ",
       bound);
}

void Check::dtype(Name name, DType dtype, std::initializer_list<DType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype) != allowed.end()) return;
  std::string names;
  for (const auto* at = allowed.begin(); at != allowed.end(); ++at) {
    if (std::find(allowed.begin(), at, *at) != at) continue;
    names += (names.empty() ? "" : " or ") + std::string(dtype_name(*at));
  }
  fail<TypeError>(name, " is ", dtype, ", but must be ", names);
}

void Check::shape(Name name, const View& view, std::initializer_list<Dim> dims) const {
  if (view.rank != std::ssize(dims) ||
      !std::equal(dims.begin(), dims.end(), view.shape.begin(), admits)) {
    fail(name, " has shape ", tuple(view.shape, std::clamp(view.rank, 0, kMaxRank)),
         ", but must be ", tuple(dims));
  }
}

void Check::array(Name name, const View& view, std::initializer_list<DType> allowed,
                  std::initializer_list<Dim> dims) const {
  if (view.device != device_) fail(name, " is on ", view.device, ", but must be on ", device_);
  dtype(name, view.dtype, allowed);
  shape(name, view, dims);
  const int size = dtype_size(view.dtype);
  // An empty array is never read, but kernels may still compute its rows' addresses.
  const bool empty = std::ranges::count(std::span(view.shape).first(view.rank), 0) > 0;
  double span = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    span += std::max(std::abs(static_cast<double>(view.strides[axis])), empty ? 0.0 : 1.0) *
            std::max(static_cast<double>(view.shape[axis]), 1.0) * size;
  }
  if (span > kMaxSpanBytes) {
    fail(name, " has shape ", tuple(view.shape, view.rank), " and strides ",
         tuple(view.strides, view.rank), ", which no address space holds");
  }
  if (empty) return;
  const int alignment = unaligned_ ? 1 : size;
  if (view.data == nullptr || reinterpret_cast<std::uintptr_t>(view.data) % alignment != 0) {
    fail(name, " starts at address ", view.data, ", but must start at a nonzero multiple of ",
         alignment);
  }
}

void Check::metadata(Name name, const View& view, std::initializer_list<DType> allowed,
                     std::initializer_list<Dim> dims) const {
  on(view.device.is_cuda() ? device_ : Device{}).array(name, view, allowed, dims);
}

void Check::integers(Name name, const View& view, std::initializer_list<Dim> dims) const {
  metadata(name, view, {DType::kInt32, DType::kInt64}, dims);
}

void Check::rows(Name name, const View& view, std::initializer_list<DType> allowed,
                 std::initializer_list<Dim> dims) const {
  array(name, view, allowed, dims);
  const int last = view.rank - 1;
  if (view.strides[last] != 1 && view.shape[last] > 1 && view.shape[0] > 0) {
    fail(name, " has strides ", tuple(view.strides, view.rank), ", but the last must be 1");
  }
}

void Check::output(Name name, const View& view, std::initializer_list<NamedView> others) const {
  if (overlaps_itself(view)) {
    fail(name, " has shape ", tuple(view.shape, view.rank), " and strides ",
         tuple(view.strides, view.rank), ", but an array that is written must not overlap itself");
  }
  for (const auto& other : others) {
    if (overlaps(view, other.view)) {
      fail(name, " overlaps ", other.name, ", but an array that is written needs its own memory");
    }
  }
}

}  // namespace octavo
