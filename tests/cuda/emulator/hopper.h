// The instructions of sm_90a, from the PTX manual. Whatever runs in the background there happens
// as late as it may here: when a thread waits for it.
#pragma once

#include <cstdint>

#include "emulator/block.h"
#include "octavo/tensor.h"

namespace octavo::emulator {

/// Forgets the barriers and products of the block before.
void begin_hopper_block();

void sync_threads(int barrier, int threads, Site site = Site::here());
void signal_threads(int barrier, int threads, Site site = Site::here());
bool any_thread(int barrier, int threads, bool vote, Site site = Site::here());

void init_mbarrier(const void* barrier, int count, Site site);
void arrive(const void* barrier);
void arrive_after_copies(const void* barrier);
void wait_for_phase(const void* barrier, int parity, Site site);

/// A thread's part of a wgmma. Without `weights`, the first operand is the matrix `a`, and `b` is
/// transposed. A matrix is the low word of its descriptor.
struct Product {
  DType dtype;
  int columns;
  bool adds;
  float (*sums)[4];
  const std::uint32_t* weights;
  std::uint32_t a;
  std::uint32_t b;
};

void start_product(const Product& product);
void commit_products();
void wait_products(int pending, Site site);

}  // namespace octavo::emulator
