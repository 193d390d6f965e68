// Hides the library's ptx.h, which documents these functions, so that the kernels run on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <typeinfo>

#include "emulator/block.h"
#include "emulator/instructions.h"
#include "octavo/tensor.h"

#define OCTAVO_DEVICE inline
#define OCTAVO_UNROLL
#define OCTAVO_UNROLL_BY(count)
#define OCTAVO_NO_UNROLL

namespace octavo::cuda::ptx {

using emulator::Site;

template <class Body>
const void* entry_of() {
  static_assert(Body::kThreads * Body::kMinBlocks <= 1536, "more than sm_86 or sm_120 holds");
  using Arguments = typename Body::Arguments;  // NOLINT(readability-redundant-typename)
  static constexpr emulator::Entry kEntry{
      [](const void* arguments) { Body::run(*static_cast<const Arguments*>(arguments)); },
      sizeof(Arguments), Body::kThreads, &typeid(Body)};
  return &kEntry;
}

inline int thread_index() { return emulator::place.thread; }
inline int block_index() { return emulator::place.block; }
inline int block_count() { return emulator::place.blocks; }
inline std::byte* shared_memory() { return emulator::place.shared.data(); }

using emulator::ballot;
using emulator::sync_block;
using emulator::sync_warp;

inline void keep_order() {}

// Kernels run one after another.
inline void wait_for_earlier_kernels() {}
inline void let_next_kernel_start() {}

template <class T>
T shuffle(T value, int lane, Site site = Site::here()) {
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(emulator::shuffle(std::bit_cast<Bits>(value), lane, site)));
}

template <class T>
T shuffle_xor(T value, int mask, Site site = Site::here()) {
  return shuffle(value, thread_index() ^ mask, site);
}

template <class T>
T load(const void* at, Site site = Site::here()) {
  emulator::check_access(at, sizeof(T), site);
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void store(void* at, const T& value, Site site = Site::here()) {
  emulator::check_access(at, sizeof(T), site);
  std::memcpy(at, &value, sizeof value);
}

// A thread runs alone until it meets others, so these are atomic as they stand.

inline std::int32_t atomic_add(std::int32_t* at, std::int32_t value, Site site = Site::here()) {
  const auto old = load<std::int32_t>(at, site);
  *at = static_cast<std::int32_t>(std::int64_t{old} + value);
  return old;
}

template <class T>
T atomic_max(T* at, T value, Site site = Site::here()) {
  const auto old = load<T>(at, site);
  if (value > old) *at = value;
  return old;
}

inline std::int32_t atomic_cas(std::int32_t* at, std::int32_t expected, std::int32_t value,
                               Site site = Site::here()) {
  const auto old = load<std::int32_t>(at, site);
  if (old == expected) *at = value;
  return old;
}

using emulator::commit_copies;
using emulator::copy_async;
using emulator::copy_word_async;

template <int kPending>
void wait_copies(Site site = Site::here()) {
  emulator::wait_copies(kPending, site);
}

using emulator::load_matrices;
using emulator::load_transposed;

template <DType kType>
void mma(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1,
         Site site = Site::here()) {
  emulator::mma(kType, sums, a, b0 | (std::uint64_t{b1} << 32), site);
}

template <DType kType>
std::uint32_t pack(float first, float second) {
  return emulator::narrow(kType, first) | (emulator::narrow(kType, second) << 16);
}

template <DType kType>
float widen(std::uint32_t bits) {
  return emulator::widen(kType, bits);
}

using emulator::e4m3_to_halves;
using emulator::pack_e4m3;

#ifdef OCTAVO_WITHOUT_FP8
inline constexpr bool kHasFp8 = false;
#else
inline constexpr bool kHasFp8 = true;
#endif

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float reciprocal(float x) { return 1 / x; }

inline std::uint32_t bits_of(float x) { return std::bit_cast<std::uint32_t>(x); }
inline float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

}  // namespace octavo::cuda::ptx
