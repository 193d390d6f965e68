// Compiled once for each instruction set, with its flags and its own OCTAVO_TARGET.
//
// All code that this file instantiates must lie in that namespace. A copy of std::min, say, could
// be linked into callers on a processor that cannot run it; the test `isolation` checks for that.

#include "backends/cpu/formats/fp8_ds_mla.h"
#include "backends/cpu/formats/fp8_ds_v4_mla.h"
#include "backends/cpu/formats/fp8_e4m3.h"
#include "backends/cpu/formats/integer.h"
#include "backends/cpu/formats/nvfp4.h"
#include "backends/cpu/formats/plain.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/logits.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/scores_wide.h"
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/values.h"
#ifdef OCTAVO_SIMD_AVX512
#include "backends/cpu/kernels/scores_quads.h"
#else
#include "backends/cpu/kernels/scores_narrow.h"
#endif

namespace octavo::cpu::OCTAVO_TARGET {
namespace {

// With fewer rows, staging a tile and filling whole vectors with rows cost more than they save.
// Pairs need no staging.
template <class Key>
constexpr int min_wide_rows() {
  if (kLanes < 16) return 4 * kLanes;
  return std::is_same_v<Key, BFloat16Pair> ? 24 : 32;
}

template <class Key>
using Staged = std::conditional_t<std::is_same_v<Key, BFloat16Pair>, Key, float>;

template <class Query, class Key, class Value>
constexpr Products kNarrow = {.pack = pack_narrow<Query, Key>,
                              .score = score_narrow<Key>,
                              .accumulate = accumulate_narrow<Value>,
                              .are_finite = are_finite<Value>,
                              .value_bytes = bytes_of_row<Value>,
                              .stepping_bytes = sizeof(Value),
                              .carries = true};

// For queries of type T and tiles of Stored. QK takes Query and Key in each lane, which are the
// same again or pairs of them. Weights are floats, so PV widens.
template <class T, class Stored = T, class Query = T, class Key = Stored>
constexpr Kernels kKernels = {
    .lanes = kLanes,
    .min_wide_rows = min_wide_rows<Key>(),
    .gain = 1,
    .narrow = kNarrow<Query, Key, Stored>,
    .single = kNarrow<Query, Key, Stored>,
    .wide = {.stage_keys = std::is_same_v<Key, BFloat16Pair> ? nullptr : stage<Stored>,
             .stage_values = stage<Stored>,
             .pack = pack_wide<Query, AttentionChains<Key>>,
             .score = score_wide<Staged<Key>, AttentionChains<Key>>,
             .accumulate = accumulate_wide<float>,
             .are_finite = are_finite<float>,
             .value_bytes = bytes_of_row<float>,
             .stepping_bytes = sizeof(float)},
    .indexer = {.stage_keys = std::is_same_v<Key, BFloat16Pair> ? nullptr : stage<Stored>,
                .pack = pack_wide<Query, OneChain>,
                .score = score_wide<Staged<Key>, OneChain>},
    .write_key = Plain::write<T>,
    .write_value = Plain::write<T>,
    .rotate_back = nullptr,
    .cap_scores = cap_scores,
    .add_alibi = add_alibi,
    .add_rectified = add_rectified,
    .softmax = softmax,
    .widen = widen<T>,
    .store = store_row<T>,
    .store_quotient = store_quotient<T>,
    .blend = blend,
};

#ifdef OCTAVO_BF16_DOT
template <>
constexpr Kernels kKernels<BFloat16> = kKernels<BFloat16, BFloat16, BFloat16Pair, BFloat16Pair>;
#endif

// Has a format's readers stage every tile: `read` where the kernels took a plain tile in place, and
// `widen` where they widened it to floats.
constexpr Kernels staged_by(Kernels kernels, Stager read, Stager widen) {
  for (Products* products : {&kernels.single, &kernels.narrow, &kernels.wide}) {
    for (Stager* stager : {&products->stage_keys, &products->stage_values})
      *stager = *stager == nullptr ? read : widen;
  }
  return kernels;
}

// kernels_of<T>(format) gives a format's kernels for queries of type T.

template <class T>
constexpr Kernels kernels_of(Plain /*format*/) {
  return kKernels<T>;
}

template <class T, class Format>
constexpr Kernels kernels_of(Format /*format*/) {
  using Exact = typename Format::Exact;  // NOLINT(readability-redundant-typename)
  Kernels kernels =
      staged_by(kKernels<T, Exact>, Format::template read<Exact>, Format::template read<float>);
  kernels.write_key = kernels.write_value = Format::template write<T>;
  if constexpr (detail::format_of(Format::kId).scale_bytes > 0)
    kernels.write_value = Format::template write_scales<T>;
  return kernels;
}

template <class T>
constexpr Kernels kernels_of(Fp8E4M3 /*format*/) {
  Kernels kernels = staged_by(kKernels<T, float>, Fp8E4M3::read, Fp8E4M3::read);
  kernels.gain = Float8::kGain;
  kernels.single = kNarrow<T, Float8, Float8>;
  kernels.write_key = kernels.write_value = Fp8E4M3::write<T>;
  return kernels;
}

template <class T, KvFormat kId, class Code>
constexpr Kernels kernels_of(IntegerFormat<kId, Code> /*format*/) {
  Kernels kernels = kKernels<float>;
#ifdef OCTAVO_INTEGER_DOT
  kernels.narrow = {.stage_queries = IntegerScores::stage_queries<T>,
                    .pack = IntegerScores::pack_narrow,
                    .score = IntegerScores::score_narrow,
                    .accumulate = IntegerValues<Code>::accumulate,
                    .are_finite = IntegerValues<Code>::are_finite,
                    .value_bytes = ScaledRows<Code>::bytes,
                    .stepping_bytes = kSteppingBytes<Pair<Code>>};
  kernels.wide = kernels.narrow;
  kernels.wide.stage_keys = IntegerScores::stage_keys;
  kernels.wide.pack = IntegerScores::pack_wide;
  kernels.wide.score = IntegerScores::score_wide;
  kernels.wide.stepping_bytes = sizeof(float);
#else
  for (Products* products : {&kernels.narrow, &kernels.wide}) {
    products->stage_queries = rotate_queries<T>;
    products->stage_keys = ScaledRows<Int8>::read;
    products->stage_values = ScaledRows<Code>::read;
  }
#endif
  kernels.single = kernels.narrow;
  kernels.write_key = ScaledRows<Int8>::write<T>;
  kernels.write_value = ScaledRows<Code>::template write<T>;
  kernels.rotate_back = rotate_back;
  return kernels;
}

// The kernels for bfloat16 queries and output.
template <class Format>
constexpr Kernels all_bfloat16(Format format) {
  Kernels kernels = kernels_of<BFloat16>(format);
#ifdef OCTAVO_PAIRED_KEYS
  if constexpr (!detail::format_of(Format::kId).rotated) {
    Kernels paired = kKernels<BFloat16>;
    paired.narrow.accumulate = accumulate_paired<accumulate_narrow<BFloat16Pair>>;
    paired.single = paired.narrow;
    paired.wide.stage_values = nullptr;
    paired.wide.accumulate = accumulate_paired<accumulate_wide<BFloat16Pair>>;
    paired.wide.are_finite = are_finite<BFloat16>;
    paired.wide.value_bytes = bytes_of_row<BFloat16>;
    if constexpr (std::is_same_v<Format, Fp8E4M3>) {
      paired = staged_by(paired, Format::read_bfloat16, nullptr);
      paired.single = kNarrow<BFloat16Pair, Pair<Float8>, Float8>;
      paired.single.accumulate = accumulate_paired<accumulate_narrow<Pair<Float8>>>;
    } else if constexpr (!std::is_same_v<Format, Plain>) {
      paired = staged_by(paired, Format::template read<BFloat16>, nullptr);
    }
    paired.write_key = kernels.write_key;
    paired.write_value = kernels.write_value;
    kernels = paired;
  }
#endif
  return kernels;
}

template <class... Formats>
constexpr KernelSet kernel_set_of() {
  KernelSet set{};
  ((set.formats[static_cast<int>(Formats::kId)] = {kernels_of<float>(Formats{}),
                                                   kernels_of<BFloat16>(Formats{}),
                                                   kernels_of<Float16>(Formats{}),
                                                   all_bfloat16(Formats{})}),
   ...);
  return set;
}

}  // namespace

// The formats that the CPU has.
extern constinit const KernelSet kKernelSet =
    kernel_set_of<Plain, Fp8E4M3, Nvfp4, Fp8DsMla, Int8Format, K8V4Format, Fp8DsV4Mla,
                  Fp8DsV41Mla>();

}  // namespace octavo::cpu::OCTAVO_TARGET
