// Each operation makes the calls of one step. It returns whether its kernels ran on a live token,
// or throws as the library does.
#pragma once

#include <cstdint>

#include "octavo/batch.h"
#include "source.h"

namespace octavo::fuzz {

bool attention(Source& source);
bool shared_prefixes(Source& source);  ///< Counts only if some keys were shared.
bool mla(Source& source);
bool indexer(Source& source);
bool append(Source& source);
bool merge(Source& source);
bool gated_delta(Source& source);
bool mamba2(Source& source);
bool convolution(Source& source);
bool linear(Source& source);
bool rowwise(Source& source);
bool pool(Source& source);

/// What the batch of every layer has.
struct Queries {
  static constexpr std::int64_t kMaxSeqs = 4;

  /// Sequences that are to share a prefix are several, and short.
  explicit Queries(Source& source, bool to_share = false);

  /// `value(seq)` for each sequence.
  template <class Value>
  MutableView per_seq(Source& source, const Value& value) const {
    Integers values;
    for (std::int64_t seq = 0; seq < std::ssize(lens); ++seq) values.push_back(value(seq));
    return source.integers(values);
  }

  /// `value(seq, query)`, `width` times for each token.
  template <class Value>
  [[nodiscard]] Integers per_token(const Value& value, std::int64_t width = 1) const {
    Integers values;
    for (std::int64_t seq = 0; seq < std::ssize(lens); ++seq) {
      for (std::int64_t n = 0; n < lens[seq] * width; ++n) values.push_back(value(seq, n / width));
    }
    return values;
  }

  /// One flag, or an array of them.
  std::variant<bool, View> flags(Source& source) const;

  bool in_c;      ///< Whether the step goes through the C API.
  Integers lens;  ///< As they were before any twist.
  std::int64_t tokens = 0;
  std::int64_t rows = 0;  ///< With the padding.
  Batch batch;
};

}  // namespace octavo::fuzz
