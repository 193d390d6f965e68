#include "emulator/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <functional>
#include <map>
#include <new>

namespace octavo::emulator {
namespace {

// After each allocation. No page is larger.
constexpr std::size_t kGuardBytes = 64 << 10;

std::map<const void*, std::span<std::byte>, std::greater<>> allocations;

}  // namespace

std::span<std::byte> reserve(std::size_t bytes) {
  void* const start =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(start), bytes};
}

void set_open(std::span<std::byte> pages, bool open) {
  if (mprotect(pages.data(), pages.size(), open ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
    throw std::bad_alloc();
}

void* allocate(std::size_t bytes) {
  const std::span memory = reserve(bytes + kGuardBytes).first(bytes);
  set_open(memory, true);
  std::memset(memory.data(), kPoison, bytes);
  set_open(memory, false);
  allocations.emplace(memory.data(), memory);
  return memory.data();
}

void release(void* memory) {
  munmap(memory, allocations.at(memory).size() + kGuardBytes);
  allocations.erase(memory);
}

bool is_allocated(const void* at, std::size_t bytes) {
  const auto below = allocations.lower_bound(at);
  return below != allocations.end() && holds(below->second, at, bytes);
}

void set_allocations_open(bool open, const void* at) {
  for (const auto& [start, memory] : allocations) {
    if (at == nullptr || holds(memory, at, 0)) set_open(memory, open);
  }
}

}  // namespace octavo::emulator
