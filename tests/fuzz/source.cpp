#include "source.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>

#include "octavo/limits.h"

namespace octavo::fuzz {
namespace {

constexpr int kSeedBytes = 4;
constexpr int kMaxTwists = 4;
// About as many as the longest operation has.
constexpr int kPlaces = 80;

constexpr double kMaxArrayBytes = 4 << 20;
constexpr std::size_t kMaxScratchBytes = 24 << 20;
// The library must refuse an array that reaches further, so it needs no memory.
constexpr double kAddressSpace = 0x1p57;

int axes(const View& view) { return std::clamp(view.rank, 0, kMaxRank); }

bool is_empty(const View& view) {
  return std::any_of(view.shape.begin(), view.shape.begin() + axes(view),
                     [](std::int64_t size) { return size <= 0; });
}

// The bytes from the first element of each axis to its last.
std::array<double, kMaxRank> extents(const View& view) {
  std::array<double, kMaxRank> bytes{};
  for (int axis = 0; axis < axes(view) && !is_empty(view); ++axis) {
    bytes[axis] = static_cast<double>(view.strides[axis]) *
                  static_cast<double>(view.shape[axis] - 1) * dtype_size(view.dtype);
  }
  return bytes;
}

double reach(const View& view) {
  double bytes = 0;
  for (const double extent : extents(view)) bytes += std::abs(extent);
  return bytes;
}

// The address of element `n` in the row-major order of `shape`, or null if the view has none.
std::byte* element(const View& view, std::span<const std::int64_t> shape, std::int64_t n) {
  if (view.rank != std::ssize(shape) || reach(view) > kMaxArrayBytes) return nullptr;
  std::int64_t offset = 0;
  for (int axis = view.rank - 1; axis >= 0; n /= shape[axis--]) {
    if (is_empty(view) || shape[axis] <= 0 || n % shape[axis] >= view.shape[axis]) return nullptr;
    offset += n % shape[axis] * view.strides[axis];
  }
  return static_cast<std::byte*>(const_cast<void*>(view.data)) + (offset * dtype_size(view.dtype));
}

// All targets are little-endian, so this cuts a value to a narrower type.
template <class T>
void store(const View& view, std::span<const std::int64_t> shape, std::int64_t n, T value) {
  if (std::byte* at = element(view, shape, n))
    std::memcpy(at, &value, std::min<std::size_t>(sizeof value, dtype_size(view.dtype)));
}

}  // namespace

// The first bytes seed a stream that is added to the rest, so a short input is a whole random case.
Source::Source(std::span<const std::uint8_t> bytes) {
  std::uint32_t seed = 0;
  bytes_ = bytes.subspan(std::min<std::size_t>(bytes.size(), kSeedBytes));
  for (const std::uint8_t byte : bytes.first(bytes.size() - bytes_.size())) seed = seed << 8 | byte;
  random_.seed(seed);
  for (int i = 0; i < kMaxTwists; ++i)
    twists_.push_back({number(0, kPlaces), number(0, 255), number(0, 255)});
  twists_.resize(number(1, kMaxTwists));
}

std::int64_t Source::number(std::int64_t low, std::int64_t high) {
  auto byte = static_cast<std::uint8_t>(random_());
  if (!bytes_.empty()) {
    byte += bytes_.front();
    bytes_ = bytes_.subspan(1);
  }
  return low + (byte % (high - low + 1));
}

std::int64_t Source::Twist::of(std::int64_t value) const {
  using Wide = std::numeric_limits<std::int64_t>;
  using Narrow = std::numeric_limits<std::int32_t>;
  constexpr std::int64_t kEdges[] = {0,          0,           kMaxHeads,     kMaxTopk,
                                     kMaxTokens, kMaxKvLen,   Narrow::max(), Narrow::min(),
                                     1LL << 62,  Wide::max(), Wide::min()};
  // Unsigned, so that these wrap.
  const auto own = static_cast<std::uint64_t>(value);
  const std::uint64_t near[] = {own, own, own, own * 2, own + 16, -own, own + (1ULL << 32)};
  const std::size_t choice = kind / 3 % (std::size(near) + std::size(kEdges));
  const std::uint64_t base =
      choice < std::size(near) ? near[choice] : kEdges[choice - std::size(near)];
  return static_cast<std::int64_t>(base + (kind % 3) - 1);
}

const Source::Twist* Source::next_place() {
  const auto found = std::find_if(twists_.begin(), twists_.end(),
                                  [&](const Twist& twist) { return twist.place == place_; });
  ++place_;
  return found == twists_.end() ? nullptr : &*found;
}

float Source::twist(float value) {
  constexpr float kEdges[] = {0, -1, FLT_MIN, FLT_TRUE_MIN, FLT_MAX, INFINITY, -INFINITY, NAN};
  const Twist* twist = next_place();
  return twist != nullptr ? kEdges[twist->kind % std::size(kEdges)] : value;
}

// Strides that every operation takes: the outer axes in either order, with gaps, or reversed.
void Source::lay_out(MutableView& view) {
  if (view.rank == 1 && one_in(4)) view.strides[0] = pick({2, -1});
  if (view.rank == 1 || is_empty(view) || !one_in(4) || reach(view) > kMaxArrayBytes) return;
  std::array order{0, 1, 2, 3};
  std::swap(order[number(0, view.rank - 2)], order[view.rank - 2]);
  std::uint64_t stride = 1;
  for (int i = view.rank - 2; i >= 0; --i) {
    stride = (stride * view.shape[order[i + 1]]) + pick({0, 0, 1, 3});
    view.strides[order[i]] = static_cast<std::int64_t>(one_in(4) ? -stride : stride);
  }
}

MutableView Source::array(DType dtype, Shape shape) {
  MutableView view(nullptr, dtype, shape);
  lay_out(view);
  int misalignment = 0;
  if (const Twist* twist = next_place()) {
    const std::int64_t axis = twist->where / 8 % view.rank, part = twist->where % 8;
    if (part < 2) view.shape[axis] = twist->of(view.shape[axis]);
    if (part >= 2 && part < 5) view.strides[axis] = twist->of(view.strides[axis]);
    if (part == 5) view.rank = static_cast<int>(twist->of(view.rank));
    if (part == 6) view.dtype = static_cast<DType>(twist->kind % 9);
    if (part == 7) misalignment = 1;
  }
  std::size_t before = 0, bytes = 0;
  if (!is_empty(view) && reach(view) <= kAddressSpace) {
    while (reach(view) > kMaxArrayBytes) {
      const auto all = extents(view);
      const auto shorter = [](double a, double b) { return std::abs(a) < std::abs(b); };
      view.strides[std::max_element(all.begin(), all.end(), shorter) - all.begin()] = 0;
    }
    for (const double extent : extents(view))
      before += static_cast<std::size_t>(std::max(-extent, 0.0));
    bytes = static_cast<std::size_t>(reach(view)) + dtype_size(view.dtype);
  }
  view.data = garbage(misalignment + bytes) + misalignment + before;
  return view;
}

MutableView Source::integers(Integers values, Shape shape) {
  if (const Twist* twist = next_place(); twist != nullptr && !values.empty()) {
    std::int64_t& value = values[twist->where % values.size()];
    value = twist->of(value);
  }
  const MutableView view = array(pick<DType>({DType::kInt32, DType::kInt64}), shape);
  for (std::int64_t n = 0; n < std::ssize(values); ++n) store(view, shape, n, values[n]);
  return view;
}

MutableView Source::floats(float value, std::int64_t count) {
  const MutableView view = array(DType::kFloat32, {count});
  for (std::int64_t n = 0; n < count; ++n)
    store(view, {&count, 1}, n, n == count - 1 ? twist(value) : value);
  return view;
}

std::span<std::byte> Source::scratch(std::size_t bytes) {
  bytes = twist(bytes);
  if (bytes > kMaxScratchBytes) bytes = number(0, 255);
  const std::int64_t offset = number(0, 63);
  return {garbage(offset + bytes) + offset, bytes};
}

std::byte* Source::zeros(std::size_t bytes) {
  return blocks_.emplace_back(std::make_unique<std::byte[]>(bytes)).get();
}

void Source::tamper(std::span<std::byte> scratch) {
  // The schedule lies at the start.
  if (const Twist* twist = next_place())
    scratch[twist->where * number(1, 8) % scratch.size()] = static_cast<std::byte>(twist->kind);
}

void Source::tamper(const MutableView& table) {
  if (const Twist* twist = next_place())
    store(table, std::span(table.shape).first(2), twist->where, twist->of(0));
}

// Random bits, or all one byte: 0, NaN, a large number or a small one in every format.
std::byte* Source::garbage(std::size_t bytes) {
  static const auto noise = [] {
    std::array<std::uint8_t, 65521> all{};
    std::generate(all.begin(), all.end(), std::mt19937());
    return all;
  }();
  std::byte* block = blocks_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
  const bool is_noise = one_in(2);
  if (!is_noise) std::memset(block, pick<int>({0, 0xff, 0x7b, 0x3c}), bytes);
  for (std::size_t at = 0; is_noise && at < bytes; at += noise.size())
    std::memcpy(block + at, noise.data(), std::min(noise.size(), bytes - at));
  return block;
}

std::int64_t entry(const View& view, std::int64_t i) {
  const std::byte* at = element(view, std::span(view.shape).first(1), i);
  if (at == nullptr || i >= view.shape[0]) return 0;
  const auto load = [at](auto value) {
    std::memcpy(&value, at, sizeof value);
    return value;
  };
  if (view.dtype == DType::kInt32) return load(std::int32_t{});
  return view.dtype == DType::kInt64 ? load(std::int64_t{}) : 0;
}

}  // namespace octavo::fuzz
