// Takes a step through the C API, whose structs may have hostile sizes too.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>

#include "octavo/c_api.h"
#include "octavo/octavo.h"
#include "source.h"

namespace octavo::fuzz {

/// Throws std::invalid_argument for a refusal, and ends the program for any other failure.
void check(octavo_status status);

/// A copy of a struct, with the size that an older or a newer header would give it, in a heap block
/// of that size.
template <class Struct>
Struct* sized(Source& source, Struct value) {
  value.size = source.twist(sizeof value);
  // The library must refuse a longer one by its size alone.
  const std::size_t bytes = value.size <= 8192 ? std::max(value.size, sizeof value.size) : 8;
  std::byte* const block = source.zeros(bytes);
  std::memcpy(block, &value, std::min(bytes, sizeof value));
  return reinterpret_cast<Struct*>(block);
}

class CStep {
 public:
  /// Plans and binds.
  template <class Spec>
  CStep(Source& source, const Spec& spec, const Limits& limits, const Batch& batch)
      : source_(source) {
    make_plan(spec, sized(source, limits_of(limits)));
    bind(batch);
  }

  /// As in C++, a step that cannot be appended may still run.
  void try_append(const View& k, const View& k_cache, const View& v = {}, const View& v_cache = {},
                  const KvScales& scales = {});

  void run(const View& q, const View& k_cache, const View& v_cache, const View& out,
           const RunOptions& options);
  void run(const View& q, const View& kv_cache, const View& out, const MlaOptions& options);
  void run_indexer(const View& q, const View& weights, const View& k_cache, const View& out);
  void run(const GatedDeltaSpec::Inputs& inputs, const View& state, const View& out);
  void run(const Mamba2Spec::Inputs& inputs, const View& state, const View& out);
  void run(const Conv1dSpec::Inputs& inputs, const View& state, const View& out);

 private:
  static octavo_limits limits_of(const Limits& limits);
  void make_plan(const AttentionSpec& spec, const octavo_limits* limits);
  void make_plan(const MlaSpec& spec, const octavo_limits* limits);
  void make_plan(const IndexerSpec& spec, const octavo_limits* limits);
  void make_plan(const GatedDeltaSpec& spec, const octavo_limits* limits);
  void make_plan(const Mamba2Spec& spec, const octavo_limits* limits);
  void make_plan(const Conv1dSpec& spec, const octavo_limits* limits);
  template <class Spec, class Make>
  void make_plan(Make make, const Spec& spec, const octavo_limits* limits);
  void bind(const Batch& batch);
  const octavo_context* context();

  Source& source_;
  std::unique_ptr<octavo_plan, void (*)(octavo_plan*)> plan_{nullptr, octavo_plan_destroy};
};

/// One that is absent, or has rank 0, is all zeros.
octavo_array to_c(const std::optional<View>& view);

}  // namespace octavo::fuzz
