// All that the kernels know of the GPU. tests/cuda has a header of the same name that runs them on
// the host, so no kernel uses an intrinsic, a built-in variable or PTX of its own.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "octavo/tensor.h"

#define OCTAVO_DEVICE __device__ __forceinline__
#define OCTAVO_UNROLL _Pragma("unroll")
#define OCTAVO_PRAGMA(text) _Pragma(#text)
#define OCTAVO_UNROLL_BY(count) OCTAVO_PRAGMA(unroll(count))
#define OCTAVO_NO_UNROLL OCTAVO_UNROLL_BY(1)

namespace octavo::cuda::ptx {

// Grids and blocks have one dimension.

template <class Body>
__global__ __launch_bounds__(Body::kThreads,
                             Body::kMinBlocks) void entry(const __grid_constant__
                                                          typename Body::Arguments arguments) {
  Body::run(arguments);
}

/// What cudaLaunchKernel takes to call `Body::run` in every thread.
template <class Body>
const void* entry_of() {
  return reinterpret_cast<const void*>(entry<Body>);
}

/// Read anew each time. The compiler would otherwise work out every address that follows from it
/// ahead of a kernel's loop, and spill the results.
OCTAVO_DEVICE int thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return static_cast<int>(index);
}

OCTAVO_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
OCTAVO_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

/// The block's shared memory, on a multiple of 1024 bytes. It starts with any content.
OCTAVO_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

// Every thread of the block, or every lane of the warp, must reach these together.

OCTAVO_DEVICE void sync_block() { __syncthreads(); }
OCTAVO_DEVICE void sync_warp() { __syncwarp(); }
/// Only keeps the compiler from moving loads across it.
OCTAVO_DEVICE void keep_order() { __syncwarp(); }
OCTAVO_DEVICE std::uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

template <class T>
OCTAVO_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
OCTAVO_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

// For kernels that are launched with Start::kEarly, and those before them. Older GPUs do nothing.

/// Until they have ended, and all that they wrote can be read.
OCTAVO_DEVICE void wait_for_earlier_kernels() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel starts once every block has called this or has ended.
OCTAVO_DEVICE void let_next_kernel_start() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Each returns the old value.

OCTAVO_DEVICE std::int32_t atomic_add(std::int32_t* at, std::int32_t value) {
  return atomicAdd(at, value);
}
template <class T>
OCTAVO_DEVICE T atomic_max(T* at, T value) {
  return atomicMax(at, value);
}
OCTAVO_DEVICE std::int32_t atomic_cas(std::int32_t* at, std::int32_t expected, std::int32_t value) {
  return atomicCAS(at, expected, value);
}

/// Reads or writes a T in one instruction, so `at` must be a multiple of its size.
template <class T>
OCTAVO_DEVICE T load(const void* at) {
  return *static_cast<const T*>(at);
}

template <class T>
OCTAVO_DEVICE void store(void* at, const T& value) {
  *static_cast<T*>(at) = value;
}

OCTAVO_DEVICE std::uint32_t shared_address(const void* at) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(at));
}

/// Starts to copy 16 aligned bytes to shared memory. Unless `live`, it reads nothing and writes
/// zeros.
OCTAVO_DEVICE void copy_async(void* shared, const void* global, bool live) {
  asm volatile(
      "{ .reg .pred dead; setp.eq.b32 dead, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, dead; }"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(live ? 1 : 0)
      : "memory");
}

/// The same for 4 aligned bytes.
OCTAVO_DEVICE void copy_word_async(void* shared, const void* global, bool live) {
  asm volatile(
      "{ .reg .pred dead; setp.eq.b32 dead, %2, 0;"
      "  cp.async.ca.shared.global.L2::128B [%0], [%1], 4, dead; }"
      :
      : "r"(shared_address(shared)), "l"(global), "r"(live ? 1 : 0)
      : "memory");
}

/// Closes a group of this thread's copies, which may be empty.
OCTAVO_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's newest groups. Other threads see them after a barrier.
template <int kPending>
OCTAVO_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane l names row `l % 8` of matrix `l / 8`, and
/// receives, of each matrix, columns `2 * (l % 4)` and the next of row `l / 4`.
OCTAVO_DEVICE void load_matrices(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

/// The same, with each matrix transposed.
OCTAVO_DEVICE void load_transposed(std::uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

/// `sums += a b`, for a of 16 x 16 and b of 16 x 8, in the fragments of mma.m16n8k16.
template <DType kType>
OCTAVO_DEVICE void mma(float (&sums)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                       std::uint32_t b1) {
#define OCTAVO_MMA(type)                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::kBFloat16) {
    OCTAVO_MMA("bf16");
  } else {
    OCTAVO_MMA("f16");
  }
#undef OCTAVO_MMA
}

// In a word that holds two numbers, the first has the low bits. Rounding is to nearest even.

template <DType kType>
OCTAVO_DEVICE std::uint32_t pack(float first, float second) {
  std::uint32_t both = 0;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  }
  return both;
}

/// The number in the low 16 bits.
template <DType kType>
OCTAVO_DEVICE float widen(std::uint32_t bits) {
  if constexpr (kType == DType::kBFloat16) {
    return __uint_as_float(bits << 16);
  } else {
    return __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
  }
}

/// Two e4m3 in the low 16 bits, saturated at 448. NaN stays NaN.
OCTAVO_DEVICE std::uint32_t pack_e4m3(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
inline constexpr bool kHasFp8 = true;
#else
inline constexpr bool kHasFp8 = false;
#endif

/// Two float16 from the two e4m3 in the low 16 bits. Without kHasFp8, it is slow.
OCTAVO_DEVICE std::uint32_t e4m3_to_halves(std::uint32_t codes) {
  const __half2_raw halves =
      __nv_cvt_fp8x2_to_halfraw2(static_cast<std::uint16_t>(codes), __NV_E4M3);
  return halves.x | (std::uint32_t{halves.y} << 16);
}

/// Within 2 units in the last place, and 0 in place of a subnormal.
OCTAVO_DEVICE float exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Within 1 unit in the last place, and 0 in place of a subnormal.
OCTAVO_DEVICE float reciprocal(float x) {
  float y = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

OCTAVO_DEVICE std::uint32_t bits_of(float x) { return __float_as_uint(x); }
OCTAVO_DEVICE float float_of(std::uint32_t bits) { return __uint_as_float(bits); }

}  // namespace octavo::cuda::ptx
