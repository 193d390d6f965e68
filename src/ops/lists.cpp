#include "ops/lists.h"

#include <algorithm>
#include <string>

namespace octavo {
namespace {

std::int64_t checked_width(const Check& check, ListNames names, const View& indices,
                           std::int64_t most, bool is_the_specs) {
  const std::int64_t width = indices.shape[indices.rank - 1];
  if (width > most) {
    check.range(("the last size of " + std::string(names.array)).c_str(), width, 0, most,
                is_the_specs ? "the spec's " + std::string(names.topk) : "");
  }
  return width;
}

}  // namespace

std::optional<std::int64_t> topk_of(const Check& check, ListNames names,
                                    const std::optional<View>& indices) {
  if (!indices) return std::nullopt;
  if (indices->rank > 2) {
    check.integers(names.array, *indices, {{"tokens"}, {"kv_heads"}, {names.topk}});
  } else {
    check.integers(names.array, *indices, {{"tokens"}, {names.topk}});
  }
  return std::max<std::int64_t>(
      checked_width(check, names, *indices, kMaxTopk, /*is_the_specs=*/false), 1);
}

View checked_indices(const StepCall& call, ListNames names, const std::optional<View>& indices,
                     std::int64_t topk) {
  const Check& check = call.check;
  const auto& layer = call.step.layer<AttentionLayer>();
  if (indices && topk == 0) {
    check.fail(names.array, " is given, but the spec has no ", names.topk,
               layer.sparse() ? "" : ", which makes it dense");
  }
  if (!indices && topk > 0)
    check.fail(names.array, " is missing, but the spec's ", names.topk, " of ", topk,
               " makes it sparse");
  if (!indices) return {};
  if (indices->rank > 2 && !layer.latent) {
    check.integers(names.array, *indices,
                   {call.tokens(), {"kv_heads", layer.kv_heads}, {names.topk}});
  } else {
    check.integers(names.array, *indices, {call.tokens(), {names.topk}});
  }
  checked_width(check, names, *indices, topk, /*is_the_specs=*/true);
  return *indices;
}

}  // namespace octavo
