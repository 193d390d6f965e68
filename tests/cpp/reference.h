// A step of attention by its definition: the numbers that it holds, the keys that each query sees,
// and the result. It shares no code with the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "octavo/octavo.h"
#include "property.h"

namespace octavo::test {

struct Seq {
  std::int32_t query_len = 0;
  std::int32_t kv_len = 0;  ///< Without left padding.
  bool causal = true;
  /// A token's numbers and lists follow from this and its position, in any step. By default, the
  /// lengths give it.
  std::optional<std::int32_t> seed = std::nullopt;
  std::int32_t left_padding = 0;
  /// Its first `common` tokens are those of sequence `parent`, whose full pages it shares.
  std::int32_t common = 0;
  std::int32_t parent = 0;
  /// From this query on, q, k and v are NaN.
  std::int32_t nan_from = std::numeric_limits<std::int32_t>::max();

  [[nodiscard]] std::int32_t end() const { return left_padding + kv_len; }
  [[nodiscard]] std::int32_t position(std::int64_t query) const {
    return end() - query_len + static_cast<std::int32_t>(query);
  }
};

struct Setting {
  /// With a topk, each token draws a list of up to that many entries.
  AttentionSpec spec = {.q_heads = 4, .kv_heads = 2, .head_dim = 64, .block_size = 16};
  std::vector<Seq> seqs;
  bool latent = false;  ///< MLA, on the sizes, the topk and the left window of `spec`.
  bool float_out = false;
  std::optional<std::int64_t> compress_ratio = std::nullopt;
  std::optional<std::int64_t> extra_topk = std::nullopt;
  bool lists_by_head = false;
  bool sinks = false;
  bool alibi = false;
  bool kv_scales = false;

  // No result may depend on the rest.
  bool head_major = false;
  std::int64_t threads = 2;
  /// Rows of q, pages, table entries and list entries beyond what is needed.
  std::int64_t padding = 3;
  std::int32_t page_seed = 0;
  std::byte junk{0xff};                    ///< Every byte of padding. This is NaN in every format.
  std::int32_t wild_page = 2'147'480'000;  ///< Every table entry that is padding.

  [[nodiscard]] bool has_extra() const { return compress_ratio || extra_topk; }
  /// The positions for each extra key.
  [[nodiscard]] std::int64_t extra_span() const { return compress_ratio.value_or(3); }
};

/// The numbers of a query, key or value. The cache holds them exactly, unless it rotates them.
struct Numbers {
  const float* exact;
  const std::byte* in_dtype;
};

class Reference {
 public:
  enum Part { kKey, kValue, kExtra };
  using Keys = std::vector<std::int32_t>;
  /// What the cache holds for a key's part. It lasts until the next call.
  using Stored = std::function<const float*(Part, std::int32_t key, std::int64_t kv_head)>;

  struct Row {
    std::vector<double> out;
    double lse;
    std::vector<double> magnitude;  ///< `out`, had no value been negative.
  };

  explicit Reference(const Setting& setting);

  [[nodiscard]] Numbers query(const Seq& seq, std::int32_t position, std::int64_t head) const;
  [[nodiscard]] Numbers row(const Seq& seq, Part part, std::int32_t key,
                            std::int64_t kv_head) const;
  [[nodiscard]] float sink(std::int64_t head) const;
  [[nodiscard]] float slope(std::int64_t head) const;

  /// A token's list for one cache, without padding.
  [[nodiscard]] Keys entries(const Seq& seq, Part part, std::int32_t position,
                             std::int64_t kv_head) const;
  /// The keys of one cache that a token sees.
  [[nodiscard]] Keys seen(const Seq& seq, Part part, std::int32_t position,
                          std::int64_t kv_head) const;

  /// In double, this is the reference. In float, it rounds its weights and result to `rounding`.
  template <class Real>
  [[nodiscard]] Row attend(const Seq& seq, std::int32_t position, std::int64_t head,
                           const Stored& stored, DType rounding) const;

 private:
  class Pool;

  /// A stream of its own for each purpose of each token.
  [[nodiscard]] Random random_for(const Seq& seq, std::int32_t position, int purpose,
                                  std::int64_t kv_head, std::int64_t member = 0) const;

  const Setting& setting_;
  const AttentionSpec& spec_ = setting_.spec;
  const Pool& queries_;
  const Pool& rows_;
};

}  // namespace octavo::test
