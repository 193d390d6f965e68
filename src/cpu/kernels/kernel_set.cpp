// Compiled once for each instruction set, with its flags and its own OCTAVO_TARGET.
//
// All code that this file instantiates must lie in that namespace. A copy of std::min, say, could
// be linked into callers on a processor that cannot run it; the test `isolation` checks for that.

#include "cpu/kernels.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/values.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

#ifdef OCTAVO_BF16_DOT
using BFloat16Operand = BFloat16Pair;
#else
using BFloat16Operand = BFloat16;
#endif

// Operand is what QK multiplies. Weights are floats, so PV always widens.
template <class T, class Operand = T>
constexpr Kernels kKernels = {
    .lanes = kLanes,
    .narrow = {.pack = pack_narrow<Operand>,
               .score = score_narrow<Operand>,
               .accumulate = accumulate_narrow<T>},
    .wide = {.pack = pack_wide<Operand>,
             .score = score_wide<std::conditional_t<std::is_same_v<T, Operand>, float, Operand>>,
             .accumulate = accumulate_wide},
    .stage_keys = stage<Operand>,
    .stage_values = stage<T>,
    .softmax = softmax,
    .widen = widen<T>,
    .store = store_quotient<T>,
    .blend = blend,
};

}  // namespace

extern const KernelSet kKernelSet = {
    .float32 = kKernels<float>,
    .bfloat16 = kKernels<BFloat16, BFloat16Operand>,
    .float16 = kKernels<Float16>,
    .read_probe = read_probe,
    .multiply_probe = multiply_probe,
};

}  // namespace octavo::cpu::OCTAVO_TARGET
