// What ptx.h is for every GPU, for the instructions that only sm_90a has.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx.h"

namespace octavo::cuda::ptx {

// Barriers 1 to 15, each for `threads` threads in whole warps.

OCTAVO_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

/// Counts towards the barrier, and does not wait.
OCTAVO_DEVICE void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

/// Waits, and returns whether any of the threads votes true.
OCTAVO_DEVICE bool any_thread(int barrier, int threads, bool vote) {
  int any = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(vote ? 1 : 0)
      : "memory");
  return any != 0;
}

/// A barrier in shared memory. A phase ends when `count` arrivals have come, and the next begins.
class Mbarrier {
 public:
  /// One thread calls this, and sync_block() must follow.
  OCTAVO_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(address()), "r"(count) : "memory");
  }

  OCTAVO_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  /// Arrives once all copies that this thread has started so far have landed.
  OCTAVO_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" : : "r"(address()) : "memory");
  }

  /// The whole warp waits until the current phase is not of this parity. Phase 0 is the first.
  OCTAVO_DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
        "  @!over bra again; }"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }

 private:
  OCTAVO_DEVICE std::uint32_t address() { return shared_address(&state_); }

  std::uint64_t state_;
};

// A whole warpgroup gives registers back to its block, or waits for more.

template <int kRegisters>
OCTAVO_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

template <int kRegisters>
OCTAVO_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kRegisters));
}

/// Stands between ordinary writes to shared memory and a group's product that reads them.
OCTAVO_DEVICE void fence_for_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A matrix in the layout of SharedRows, whose strips start on multiples of 1024 bytes.
struct SharedMatrix {
  OCTAVO_DEVICE SharedMatrix(const void* start, int strip_bytes)
      : low((shared_address(start) >> 4) + (strip_bytes >> 4 << 16)) {}

  [[nodiscard]] OCTAVO_DEVICE SharedMatrix further(int bytes) const {
    SharedMatrix moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }

  /// The swizzle is that of 128 bytes, and each 8 rows take 1024 bytes.
  [[nodiscard]] OCTAVO_DEVICE std::uint64_t descriptor() const {
    return (std::uint64_t{0x40000000U | (1024 >> 4)} << 32) | low;
  }

  std::uint32_t low;
};

// A warpgroup's products run in the background. Each warp has 16 of their 64 rows, in the fragments
// of mma(). From begin_products() until the wait, their registers must be left alone.

OCTAVO_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OCTAVO_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the newest groups.
template <int kPending>
OCTAVO_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
}

/// Keeps the compiler from moving work on a register across a beginning or a wait.
OCTAVO_DEVICE void pin(float& value) { asm volatile("" : "+f"(value) : : "memory"); }
OCTAVO_DEVICE void pin(std::uint32_t& value) { asm volatile("" : "+r"(value) : : "memory"); }

// An asm statement must spell out each register of the sums.
#define OCTAVO_SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define OCTAVO_SUMS_32(n) \
  OCTAVO_SUMS_8(n), OCTAVO_SUMS_8((n) + 1), OCTAVO_SUMS_8((n) + 2), OCTAVO_SUMS_8((n) + 3)
#define OCTAVO_SUMS_64 OCTAVO_SUMS_32(0), OCTAVO_SUMS_32(4)
#define OCTAVO_SUMS_128 OCTAVO_SUMS_64, OCTAVO_SUMS_32(8), OCTAVO_SUMS_32(12)
#define OCTAVO_NAMES_64                                                              \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
  "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OCTAVO_NAMES_128                                                               \
  OCTAVO_NAMES_64                                                                      \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OCTAVO_WGMMA_OF(type, columns, rest, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" OCTAVO_NAMES_##columns "}, " rest ";"                            \
               : OCTAVO_SUMS_##columns                                               \
               : __VA_ARGS__)
#define OCTAVO_WGMMA(...)                    \
  if constexpr (kType == DType::kBFloat16) { \
    OCTAVO_WGMMA_OF("bf16", __VA_ARGS__);    \
  } else {                                   \
    OCTAVO_WGMMA_OF("f16", __VA_ARGS__);     \
  }

/// `sums = a b^T`, or `sums += a b^T`, for 16 channels of 64 rows of a and of kColumns rows of b.
template <DType kType, int kColumns, bool kAdds>
OCTAVO_DEVICE void group_mma(float (*sums)[4], SharedMatrix a, SharedMatrix b) {
#define OCTAVO_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(kAdds ? 1 : 0)
  if constexpr (kColumns == 64) {
    OCTAVO_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", OCTAVO_INPUTS)
  } else {
    static_assert(kColumns == 128);
    OCTAVO_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", OCTAVO_INPUTS)
  }
#undef OCTAVO_INPUTS
}

/// `sums += a b`, for 16 rows and kColumns channels of b.
template <DType kType, int kColumns>
OCTAVO_DEVICE void group_mma(float (*sums)[4], const std::uint32_t (&a)[4], SharedMatrix b) {
#define OCTAVO_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor())
  if constexpr (kColumns == 64) {
    OCTAVO_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", OCTAVO_INPUTS)
  } else {
    static_assert(kColumns == 128);
    OCTAVO_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", OCTAVO_INPUTS)
  }
#undef OCTAVO_INPUTS
}

#undef OCTAVO_WGMMA
#undef OCTAVO_WGMMA_OF
#undef OCTAVO_NAMES_128
#undef OCTAVO_NAMES_64
#undef OCTAVO_SUMS_128
#undef OCTAVO_SUMS_64
#undef OCTAVO_SUMS_32
#undef OCTAVO_SUMS_8

}  // namespace octavo::cuda::ptx
