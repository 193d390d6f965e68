// Device memory. It starts as NaN, and the host faults if it touches it, as it would a GPU's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace octavo::emulator {

/// A byte of all ones is part of a NaN in every format.
inline constexpr int kPoison = 0xff;

/// Addresses that fault until they are opened, on a multiple of the page size.
std::span<std::byte> reserve(std::size_t bytes);
void set_open(std::span<std::byte> pages, bool open);

inline bool holds(std::span<const std::byte> range, const void* at, std::size_t bytes) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(at) - reinterpret_cast<std::uintptr_t>(range.data());
  return offset <= range.size() && bytes <= range.size() - offset;
}

void* allocate(std::size_t bytes);
void release(void* memory);
bool is_allocated(const void* at, std::size_t bytes);

/// Opens or closes the allocation that holds `at`, or else all of them.
void set_allocations_open(bool open, const void* at = nullptr);

}  // namespace octavo::emulator
