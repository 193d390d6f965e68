#include "backends/cuda/support.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "backends/cuda/indexer.h"
#include "backends/cuda/recurrent.h"
#include "backends/cuda/tiling.h"
#include "base/access.h"

namespace octavo::cuda {
namespace {

constexpr int kAlignment = 16;

// The formats that CUDA has. kernels/append.cu writes them, and kernels/pipeline.h reads them.
constexpr KvFormat kCudaFormats[] = {
    KvFormat::kPlain, KvFormat::kFp8E4M3,    KvFormat::kFp8DsMla,   KvFormat::kInt8,
    KvFormat::kK8V4,  KvFormat::kFp8DsV4Mla, KvFormat::kFp8DsV41Mla};

template <class... Parts>
[[noreturn]] void refuse(const Check& check, const Parts&... parts) {
  check.fail("CUDA does not support ", parts...);
}

void validate_at_most(const Check& check, const char* name, std::int64_t size, std::int64_t most) {
  if (size > most) refuse(check, "a ", name, " of ", size, "; the most is ", most);
}

void validate_multiple(const Check& check, const char* name, std::int64_t size, std::int64_t step) {
  if (size % step != 0)
    refuse(check, "a ", name, " of ", size, "; in this format it must be a multiple of ", step);
}

void validate_alignment(const Check& check, std::initializer_list<NamedView> arrays,
                        int alignment) {
  for (const auto& [name, view] : arrays) {
    const int last = view.rank - 1;
    auto bits = reinterpret_cast<std::intptr_t>(view.data);
    bits |= view.shape[last] * dtype_size(view.dtype);
    for (int axis = 0; axis < last; ++axis)
      bits |= view.shape[axis] > 1 ? stride_bytes(view, axis) : 0;
    if (view.shape[0] > 0 && bits % alignment != 0) {
      refuse(check, "the layout of ", name, ", whose rows start or end on multiples of only ",
             bits & -bits, " bytes; they need multiples of ", alignment);
    }
  }
}

}  // namespace

void validate_storage(const Check& check, const AttentionLayer& spec, std::int64_t num_blocks) {
  if (spec.dtype == DType::kFloat32)
    check.fail<TypeError>("CUDA does not support the dtype float32; use bfloat16 or float16");
  if (std::ranges::count(kCudaFormats, spec.kv_format) == 0)
    refuse(check, "the kv_format '", spec.format().name, "'");
  const std::int64_t step = kAlignment / (spec.kv_format == KvFormat::kFp8E4M3 ? 1 : 2);
  validate_multiple(check, "head_dim", spec.head_dim, step);
  validate_multiple(check, spec.latent ? "v_dim" : "v_head_dim", spec.v_dim(), step);
  if (spec.kv_format == KvFormat::kFp8DsMla &&
      (spec.v_dim() != kLatent || spec.head_dim > kLatent + kRope)) {
    refuse(check, "'fp8_ds_mla' with a head_dim of ", spec.head_dim, " and a v_dim of ",
           spec.v_dim(), "; it takes a latent of ", kLatent, " and a rope of up to ", kRope);
  }
  constexpr std::int64_t kMaxSlots = std::numeric_limits<std::int32_t>::max();
  if (num_blocks > kMaxSlots / spec.block_size) {
    refuse(check, num_blocks, " pages of ", spec.block_size, " tokens; a cache holds at most ",
           kMaxSlots, " tokens");
  }
}

void validate_layer(const Check& check, const StepPlan& plan) {
  if (const auto* spec = std::get_if<AttentionLayer>(&plan.layer)) {
    validate_storage(check, *spec, plan.limits.num_blocks);
    const HeadSize most = spec->latent ? head_size(*spec) : HeadSize{kLargestHead, kLargestHead};
    validate_at_most(check, "head_dim", spec->head_dim, most.key);
    validate_at_most(check, spec->latent ? "v_dim" : "v_head_dim", spec->v_dim(), most.value);
  } else if (const auto* indexer = std::get_if<IndexerSpec>(&plan.layer)) {
    validate_storage(check, storage_of(*indexer), plan.limits.num_blocks);
    validate_at_most(check, "head_dim", indexer->head_dim, kLargestIndexerHead);
  } else if (const auto* scan = std::get_if<ScanLayer>(&plan.layer)) {
    validate_at_most(check, scan->delta ? "k_dim" : "state_dim", scan->key_dim, kMaxStateKeys);
  } else if (const auto* convolution = std::get_if<Conv1dSpec>(&plan.layer)) {
    validate_at_most(check, "width", convolution->width, kMaxTaps);
  } else if (!holds_alternative<Paging>(plan.layer)) {
    refuse(check, kLayerNames[plan.layer.index()]);
  }
}

void validate_rows(const Check& check, std::initializer_list<NamedView> arrays) {
  validate_alignment(check, arrays, kAlignment);
}

void validate_caches(const Check& check, const AttentionLayer& spec, const View& k_cache,
                     const View& v_cache) {
  validate_alignment(check,
                     {{spec.latent ? "kv_cache" : "k_cache", k_cache},
                      {"v_cache", spec.latent ? k_cache : v_cache}},
                     spec.format().rotated ? 4 : kAlignment);
}

}  // namespace octavo::cuda
