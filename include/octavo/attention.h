// Operations that need no plan. Each throws std::invalid_argument (or TypeError) before it writes.
#pragma once

#include <optional>
#include <span>

#include "octavo/batch.h"
#include "octavo/plan.h"
#include "octavo/tensor.h"

namespace octavo {

/// Plans, binds and runs one step on scratch of its own, with the same bits as Binding::run.
/// Pass `format` for uint8 caches. Without it, the caches' dtype decides (see docs/formats.md).
void attention(const View& q, const View& k_cache, const View& v_cache, const Batch& batch,
               const MutableView& out, const RunOptions& options = {}, const Variant& variant = {},
               std::optional<KvFormat> format = std::nullopt,
               std::optional<std::int64_t> index_block_size = std::nullopt);

/// Stores token t in page `slots[t] / block_size`, row `slots[t] % block_size`.
///
/// A token with a negative slot is padding: it is neither read nor stored. Of several tokens with
/// one slot, the last wins.
///
/// @param k, v   [tokens, kv_heads, dim]
/// @param k_cache, v_cache  [blocks, block_size, kv_heads, dim], any strides with the last 1.
/// @param slots  [tokens], int32 or int64.
void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const KvScales& scales = {},
               std::optional<KvFormat> format = std::nullopt);

/// Joins results over disjoint sets of keys into the result over their union.
///
/// A row whose lse is -inf saw no key, and its part of `outs` is not read.
///
/// @param outs  Each [tokens, heads, dim], of one dtype, with dim up to kMaxMlaDim.
/// @param lses  Each [tokens, heads] float32, base e.
/// @param out   Shaped like a part, in the parts' dtype or float32.
void merge_states(std::span<const View> outs, std::span<const View> lses, const MutableView& out,
                  const MutableView& lse);

}  // namespace octavo
