#include "arrays.h"

#include <algorithm>
#include <cstring>

#include "base/access.h"

namespace octavo::test {
namespace {

#ifdef OCTAVO_SANITIZE
constexpr std::int64_t kGuard = 0;  // ASan's own guards see reads too.
#else
constexpr std::int64_t kGuard = 64;
#endif
constexpr std::byte kPoison{0xff};

}  // namespace

Guarded::Guarded(DType dtype, std::initializer_list<std::int64_t> shape, std::byte junk)
    : view(nullptr, dtype, shape),
      junk_(junk),
      size_(view.shape[0] * stride_bytes(view, 0)),
      memory_(std::make_unique_for_overwrite<std::byte[]>(size_ + (2 * kGuard))) {
  std::memset(memory_.get(), static_cast<int>(junk), size_ + (2 * kGuard));
  view.data = memory_.get() + kGuard;
}

Guarded::~Guarded() {
  for (const std::byte* guard : {memory_.get(), memory_.get() + kGuard + size_})
    EXPECT_EQ(std::count(guard, guard + kGuard, junk_), kGuard);
}

std::span<std::byte> Guarded::bytes() const { return {memory_.get() + kGuard, size_}; }

MutableView rows_of(MutableView view, std::int64_t first, std::int64_t count) {
  view.data = address(view, first);
  view.shape[0] = count;
  return view;
}

void poison(const MutableView& view) {
  std::fill(address(view, 0), address(view, view.shape[0]), kPoison);
}

std::vector<std::byte> bytes_of(std::initializer_list<View> views) {
  std::vector<std::byte> bytes;
  for (std::int64_t row = 0; row < views.begin()->shape[0]; ++row) {
    for (const View& view : views)
      bytes.insert(bytes.end(), address(view, row), address(view, row + 1));
  }
  return bytes;
}

MutableView only_head(MutableView view) {
  --view.rank;
  view.shape[view.rank - 1] = view.shape[view.rank];
  view.strides[view.rank - 1] = 1;
  return view;
}

}  // namespace octavo::test
