// Compiled once for each instruction set, with its flags and its own OCTAVO_TARGET.
//
// All code that this file instantiates must lie in that namespace. A copy of std::min, say, could
// be linked into callers on a processor that cannot run it; the test `isolation` checks for that.

#include "cpu/kernels.h"
#include "cpu/kernels/encode.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/packed.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/scores.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/values.h"

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

// With fewer rows, staging a tile and filling whole vectors with rows cost more than they save.
// Each narrow panel widens the keys again, which FP8 makes dear. Pairs need no staging.
template <class Key>
constexpr int min_wide_rows() {
  if (std::is_same_v<Key, Float8>) return 2 * kLanes;
  if (kLanes < 16) return 4 * kLanes;
  return std::is_same_v<Key, BFloat16Pair> ? 24 : 32;
}

// T is the queries' type and Stored the cache's. QK takes Query and Key in each lane, which are the
// same again or pairs of them. Weights are floats, so PV widens.
template <class T, class Stored = T, class Query = T, class Key = Stored>
constexpr Kernels kKernels = {
    .lanes = kLanes,
    .min_wide_rows = min_wide_rows<Key>(),
    .gain = std::is_same_v<Stored, Float8> ? Float8::kGain : 1,
    .narrow = {.pack = pack_narrow<Query, Key>,
               .score = score_narrow<Key>,
               .accumulate = accumulate_narrow<Stored>},
    .wide = {.pack = pack_wide<Query>,
             .score = score_wide<std::conditional_t<std::is_same_v<Key, Stored>, float, Key>>,
             .accumulate = accumulate_wide<float>},
    .stage_keys = std::is_same_v<Key, BFloat16Pair> ? nullptr : stage<Stored>,
    .stage_values = stage<Stored>,
    .encode = encode<T, Stored>,
    .cap_scores = cap_scores,
    .add_alibi = add_alibi,
    .add_rectified = add_rectified,
    .softmax = softmax,
    .widen = widen<T>,
    .store = store_quotient<T>,
    .blend = blend,
    .multiply_probe =
        multiply_probe<std::conditional_t<std::is_same_v<Key, BFloat16Pair>, Key, float>>,
};

// A packed format is always staged, so the kernels meet floats.
template <class T, class Format>
constexpr Kernels kPackedKernels = [] {
  Kernels kernels = kKernels<T>;
  kernels.narrow = kKernels<float>.narrow;
  kernels.narrow.pack = pack_narrow<T, float>;
  kernels.stage_keys = kernels.stage_values = Format::stage;
  kernels.encode = Format::template encode<T>;
  return kernels;
}();

template <class Format>
constexpr FormatKernels kPacked = {.float32 = kPackedKernels<float, Format>,
                                   .bfloat16 = kPackedKernels<BFloat16, Format>,
                                   .float16 = kPackedKernels<Float16, Format>};

#ifdef OCTAVO_BF16_DOT
constexpr Kernels kBFloat16Kernels = kKernels<BFloat16, BFloat16, BFloat16Pair, BFloat16Pair>;
#else
constexpr Kernels kBFloat16Kernels = kKernels<BFloat16>;
#endif

constexpr Kernels kAllBFloat16Kernels = [] {
  Kernels kernels = kBFloat16Kernels;
#ifdef OCTAVO_PAIRED_KEYS
  kernels.narrow.accumulate = accumulate_paired<accumulate_narrow<BFloat16Pair>>;
  kernels.wide.accumulate = accumulate_paired<accumulate_wide<BFloat16Pair>>;
  kernels.stage_values = nullptr;
#endif
  return kernels;
}();

}  // namespace

extern const KernelSet kKernelSet = {
    .plain = {.float32 = kKernels<float>,
              .bfloat16 = kBFloat16Kernels,
              .float16 = kKernels<Float16>},
    .all_bfloat16 = kAllBFloat16Kernels,
    .fp8 = {.float32 = kKernels<float, Float8>,
            .bfloat16 = kKernels<BFloat16, Float8>,
            .float16 = kKernels<Float16, Float8>},
    .nvfp4 = kPacked<Nvfp4>,
    .fp8_ds_mla = kPacked<Fp8DsMla>,
    .read_probe = read_probe,
};

}  // namespace octavo::cpu::OCTAVO_TARGET
