// The CPU's writer of a plain cache, which the kernels read as it is.
//
// A packed format has such a struct, which isa/kernel_set.cpp lists. It has:
//   kId                                      its KvFormat
//   write<T>(from, scale, to, count, latent) stores one row of `count` channels of type T, divided
//                                            by `scale`; the first `latent` are MLA's latent
//   Exact                                    BFloat16 if that holds all of its values, else float
//   read<To>(rows, staged, stride)           decodes a tile into rows of float or BFloat16, and
//                                            leaves the call's scale to the caller
#pragma once

#include <cstring>

#include "backends/cpu/kernels/rows.h"

namespace octavo::cpu::OCTAVO_TARGET {

struct Plain {
  static constexpr KvFormat kId = KvFormat::kPlain;

  template <class T>
  static void write(const std::byte* from, float /*scale*/, std::byte* to, int count,
                    int /*latent*/) {
    std::memcpy(to, from, count * sizeof(T));
  }
};

}  // namespace octavo::cpu::OCTAVO_TARGET
