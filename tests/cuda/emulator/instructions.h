// What the instructions that compute do, from the PTX manual.
#pragma once

#include <cstdint>

#include "emulator/block.h"
#include "octavo/tensor.h"

namespace octavo::emulator {

std::uint32_t ballot(bool vote, Site site = Site::here());
std::uint64_t shuffle(std::uint64_t value, int lane, Site site);

void load_matrices(std::uint32_t (&to)[4], const void* row, Site site = Site::here());
void load_transposed(std::uint32_t (&to)[4], const void* row, Site site = Site::here());
void mma(DType dtype, float (&sums)[4], const std::uint32_t (&a)[4], std::uint64_t b, Site site);

/// A warp's operands of one mma.
struct Matrices {
  using Row [[gnu::vector_size(32)]] = float;

  // From and to a lane's fragments.
  void set_a(DType dtype, int lane, const std::uint32_t* fragment);
  void set_sums(int lane, const float* fragment);
  void get_sums(int lane, float* fragment) const;

  float a[16][16];
  Row b[16];
  Row sums[16];
};

/// `sums += a b`, as tensor cores round it.
void multiply(Matrices& m);

std::uint32_t narrow(DType dtype, float value);
float widen(DType dtype, std::uint32_t bits);
std::uint32_t pack_e4m3(float first, float second);
std::uint32_t e4m3_to_halves(std::uint32_t codes);

}  // namespace octavo::emulator
