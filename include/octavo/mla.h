// Multi-head latent attention in its absorbed form: a token caches one row for all heads. The row
// is the key, and its first v_dim channels are the value. What is not said here is as in plan.h.
#pragma once

#include <cstdint>
#include <optional>

#include "octavo/kv_format.h"
#include "octavo/plan.h"
#include "octavo/shard.h"

namespace octavo {

struct MlaSpec {
  /// Any number up to kMaxHeads.
  std::int64_t heads = 0;
  /// The latent's channels plus the rope's: an even number up to kMaxMlaDim.
  std::int64_t head_dim = 576;
  /// The latent's channels.
  std::int64_t v_dim = 512;
  std::int64_t block_size = 0;
  DType dtype = DType::kFloat32;
  /// kPlain, kFp8DsMla, kFp8DsV4Mla or kFp8DsV41Mla.
  KvFormat kv_format = KvFormat::kPlain;
  /// Makes the attention sparse: each token brings a list of up to this many keys.
  std::optional<std::int64_t> topk = std::nullopt;
  Shard shard = {};
  /// In place of a topk: a token sees only the last this many positions, up to its own.
  std::optional<std::int64_t> window = std::nullopt;

  // With either of these, a token's softmax also takes ExtraKeys. They need a topk, or a window of
  // up to kMaxTopk.

  /// The extra cache has one key for each group of this many positions, from 2. Without an
  /// extra_topk, a token sees those of all groups that end at or before its position.
  std::optional<std::int64_t> compress_ratio = std::nullopt;
  /// Each token brings a list of up to this many extra keys.
  std::optional<std::int64_t> extra_topk = std::nullopt;

  /// The dtype of the cache, and its last size.
  [[nodiscard]] constexpr DType cache_dtype() const {
    return detail::format_of(kv_format).dtype.value_or(dtype);
  }
  [[nodiscard]] constexpr std::int64_t row_size() const {
    return detail::format_of(kv_format).row_size(head_dim, v_dim);
  }
};

/// Keys in a second cache, with pages of its own.
struct ExtraKeys {
  /// [blocks, any block size, row_size], in the spec's format.
  View kv_cache;
  /// [seqs, max_blocks], int32 or int64. Entries that lead to no key that is seen are padding.
  View block_table;
  /// [tokens, extra_topk or fewer], as MlaOptions::indices. With a compress_ratio, each must be
  /// below `kv_len / compress_ratio`.
  std::optional<View> indices = std::nullopt;
};

struct MlaOptions {
  /// Multiplies q . k. It has no default, since it depends on the head size before absorption.
  float scale;
  /// [tokens, heads] float32.
  std::optional<MutableView> lse = std::nullopt;
  /// [tokens, topk or fewer], int32 or int64, for a spec with a topk: the positions in its own
  /// sequence that a token sees, in place of every other rule. A negative entry is padding, and a
  /// repeated one counts each time.
  std::optional<View> indices = std::nullopt;
  /// [heads] float32, as in RunOptions.
  std::optional<View> sinks = std::nullopt;
  std::optional<ExtraKeys> extra = std::nullopt;
};

class MlaBinding {
 public:
  /// @param kv        [tokens, head_dim]
  /// @param kv_cache  [blocks, block_size, row_size]
  void append(const View& kv, const MutableView& kv_cache) const;

  /// @param q    [tokens, heads, head_dim]
  /// @param out  [tokens, heads, v_dim]
  void run(const View& q, const View& kv_cache, const MutableView& out,
           const MlaOptions& options) const;

  void check() const;

  /// If the spec has a topk, the counts assume that each token's list of keys is full.
  [[nodiscard]] Description describe() const;

 private:
  friend BasicPlan<MlaSpec, MlaBinding>;
  explicit MlaBinding(const detail::Bound<MlaSpec>& bound) : bound_(bound) {}

  detail::Bound<MlaSpec> bound_;
};

using MlaPlan = BasicPlan<MlaSpec, MlaBinding>;

/// Plans, binds and runs one step, with the same bits as MlaBinding::run. The last size of `out` is
/// v_dim. `format` is as for attention().
void mla_attention(const View& q, const View& kv_cache, const Batch& batch, const MutableView& out,
                   const MlaOptions& options, std::optional<KvFormat> format = std::nullopt,
                   std::optional<std::int64_t> window = std::nullopt,
                   std::optional<std::int64_t> compress_ratio = std::nullopt);

/// As append_kv, for rows that all heads share: MLA's, or the indexer's keys.
/// `v_dim` matters only for a format that stores the latent apart from the rope.
void append_mla(const View& kv, const MutableView& kv_cache, const View& slots,
                std::int64_t v_dim = MlaSpec{}.v_dim,
                std::optional<KvFormat> format = std::nullopt);

}  // namespace octavo
