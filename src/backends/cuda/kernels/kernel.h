// What every kernel is made of.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx.h"
#include "backends/cuda/runtime.h"
#include "schedule/step.h"

namespace octavo::cuda {

inline constexpr int kLanes = 32;

/// A body has `Arguments`, `kThreads`, `kSharedBytes`, the `kMinBlocks` that a multiprocessor's
/// registers must hold, and a static `run(const Arguments&)`.
template <class Body>
Kernel kernel_of() {
  static_assert(Body::kThreads % kLanes == 0 && Body::kSharedBytes <= kHopperSharedBytes);
  static_assert(Body::kSharedBytes <= kMaxSharedBytes || requires { Body::kNeedsHopper; });
  return {ptx::entry_of<Body>(), Body::kThreads, Body::kSharedBytes};
}

OCTAVO_DEVICE int lane_index() { return ptx::thread_index() % kLanes; }
OCTAVO_DEVICE int warp_index() { return ptx::thread_index() / kLanes; }
OCTAVO_DEVICE int index_in_group() { return ptx::thread_index() % kGroupThreads; }

/// What one instruction moves at most.
struct alignas(16) Words {
  std::uint32_t at[4];
};
struct alignas(16) Floats {
  float at[4];
};

struct alignas(8) Pair {
  float at[2];
};

/// Keeps the first fault that any thread reports.
OCTAVO_DEVICE void report(Step::Header* header, const Fault& fault) {
  if (ptx::atomic_cas(&header->fault.kind, Fault::kNone, fault.kind) != Fault::kNone) return;
  header->fault.index = fault.index;
  header->fault.value = fault.value;
  header->fault.bound = fault.bound;
  header->fault.column = fault.column;
}

/// Whether the scratch holds a step with this seal, whose tokens fit in `rows`. If not, all rows
/// are padding.
OCTAVO_DEVICE bool is_usable(Step::Header* header, std::uint64_t seal, std::int64_t rows) {
  if (header->seal != seal) return false;
  if (header->tokens <= rows) return true;
  if (index_in_group() == 0)
    report(header, {.kind = Fault::kTooFewRows, .value = header->tokens, .bound = rows});
  return false;
}

/// One element of a float32, bfloat16 or float16 array.
OCTAVO_DEVICE void store_float(void* at, DType dtype, float value) {
  if (dtype == DType::kFloat32) return ptx::store(at, value);
  ptx::store(at, static_cast<std::uint16_t>(dtype == DType::kBFloat16
                                                ? ptx::pack<DType::kBFloat16>(value, 0)
                                                : ptx::pack<DType::kFloat16>(value, 0)));
}

}  // namespace octavo::cuda
