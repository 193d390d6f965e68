// Compiled once for each instruction set, under the rule at the top of kernel_set.cpp.

#include "backends/cpu/linear/input_major.h"
#include "backends/cpu/linear/output_major.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

template <class X, class T>
constexpr LinearForms kForms = {
    .output_major = {widen<X>, sizeof(float), output_major::multiply<T>},
    .input_major = {widen<X>, sizeof(float), input_major::multiply<T>},
};

#ifdef OCTAVO_BF16_DOT
void copy_bfloat16(const std::byte* from, float* to, int count) {
  std::memcpy(to, from, count * sizeof(BFloat16));
}

template <>
constexpr LinearForms kForms<BFloat16, BFloat16> = {
    .output_major = {copy_bfloat16, sizeof(BFloat16),
                     output_major::multiply<BFloat16, BFloat16Pair>},
    .input_major = {widen<BFloat16>, sizeof(float), input_major::multiply<BFloat16>},
};
#endif

}  // namespace

extern constinit const LinearKernels kLinear = {{
    {kForms<float, float>, kForms<float, float>},
    {kForms<BFloat16, BFloat16>, kForms<float, BFloat16>},
    {kForms<Float16, Float16>, kForms<float, Float16>},
}};

}  // namespace octavo::cpu::OCTAVO_TARGET
