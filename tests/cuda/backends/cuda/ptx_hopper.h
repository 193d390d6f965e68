// Hides the library's ptx_hopper.h, which documents these functions.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx.h"
#include "emulator/hopper.h"

namespace octavo::cuda::ptx {

using emulator::any_thread;
using emulator::signal_threads;
using emulator::sync_threads;

class Mbarrier {
 public:
  void init(int count, Site site = Site::here()) { emulator::init_mbarrier(&state_, count, site); }
  void arrive() { emulator::arrive(&state_); }
  void arrive_after_copies() { emulator::arrive_after_copies(&state_); }
  void wait(int parity, Site site = Site::here()) {
    emulator::wait_for_phase(&state_, parity, site);
  }

 private:
  std::uint64_t state_;
};

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}
inline void fence_for_products() {}

struct SharedMatrix {
  SharedMatrix(const void* start, int strip_bytes)
      : low(((static_cast<const std::byte*>(start) - shared_memory()) >> 4) +
            (strip_bytes >> 4 << 16)) {}

  [[nodiscard]] SharedMatrix further(int bytes) const {
    SharedMatrix moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }

  std::uint32_t low;
};

inline void begin_products() {}
using emulator::commit_products;

template <int kPending>
void wait_products(Site site = Site::here()) {
  emulator::wait_products(kPending, site);
}

inline void pin(auto& /*value*/) {}

template <DType kType, int kColumns, bool kAdds>
void group_mma(float (*sums)[4], SharedMatrix a, SharedMatrix b) {
  emulator::start_product({kType, kColumns, kAdds, sums, nullptr, a.low, b.low});
}

template <DType kType, int kColumns>
void group_mma(float (*sums)[4], const std::uint32_t (&a)[4], SharedMatrix b) {
  emulator::start_product({kType, kColumns, true, sums, a, 0, b.low});
}

}  // namespace octavo::cuda::ptx
