// What an instruction set supplies to the one attention driver.
//
// The driver works on panels: a few query rows against one tile of keys. A panel's scores lie key
// by key, `scores[key * width + row]`, so softmax runs down vector lanes and needs no transpose.
//
// Every kernel adds in the one order of docs/architecture.md, whatever the panel's shape.
//
// This header is compiled with every instruction set's flags, so it holds no code: the linker could
// pick any one copy of an inline function for all callers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>

#include "backends/cpu/prefetcher.h"
#include "octavo/kv_format.h"

namespace octavo::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kTileKeys = 64;
inline constexpr int kNarrowPanelRows = 4;
inline constexpr int kWidePanelVectors = 3;
inline constexpr int kMaxPanelRows = kWidePanelVectors * kMaxLanes;

/// Keys are scored in blocks, so this many addresses past a list's end must hold a live key too.
inline constexpr int kSpareRows = kMaxLanes;

/// Rows that may lie anywhere: row i starts `offset` bytes after `at[i]`.
struct Rows {
  const std::byte* const* at;
  std::ptrdiff_t offset;
  int count;
  int channels;
  int latent = 0;  ///< How many of the channels are MLA's latent, which a format may store apart.
  const std::byte* const* scales = nullptr;  ///< Of each row, if the format has scale_bytes.
};

/// Copies a tile into rows that are `stride` floats apart, in the type that a kernel takes.
using Stager = void (*)(const Rows& rows, float* staged, int stride);

/// The running softmax of a panel's rows.
struct alignas(kCacheLine) SoftmaxState {
  float max[kMaxPanelRows];
  float sum[kMaxPanelRows];
  float rescale[kMaxPanelRows];  ///< What the latest tile's maximum does to the earlier sums.
};

/// Lets PV take a tile in slabs of keys. Between two slabs, its chains wait in rows that lie like
/// those of the sums.
struct Carry {
  const float* resume = nullptr;  ///< Null for the first slab.
  float* suspend = nullptr;       ///< Null for the last slab, which alone adds to the sums.
};

/// A panel's softmax weights, `at[key * width + row]`.
struct Weights {
  const float* at;
  int width;
  int rows;
  const float* units = nullptr;  ///< If the weights are integers, what 1 is worth in each row.
  Carry carry = {};
};

/// ALiBi for each lane of a panel's first scores: its head's slope, and how far its query stands
/// after its key.
struct Alibi {
  float slope[kMaxPanelRows];
  std::int32_t offset[kMaxPanelRows];
};

/// One way of multiplying a panel with a tile.
struct Products {
  /// Each of these is null if the kernels read those rows as they are.
  Stager stage_queries = nullptr;
  Stager stage_keys = nullptr;
  Stager stage_values = nullptr;

  /// Lays queries out for score(), with zeros in the rows from `queries.count` up to `width`.
  void (*pack)(const Rows& queries, int width, float* packed);
  /// `scores = scale * K Q^T`. It may write up to kSpareRows keys more.
  void (*score)(const float* packed, int rows, const Rows& keys, float scale, float* scores,
                Prefetcher& ahead);
  /// `sums[row] = rescale[row] * sums[row] + weights[row] V`, on rows `stride` floats apart.
  void (*accumulate)(const Weights& weights, const Rows& values, const float* rescale, float* sums,
                     int stride, Prefetcher& ahead);
  /// Whether no value is infinite or NaN, so that a weight of 0 hides it.
  bool (*are_finite)(const Rows& values);
  /// Of a value with this many channels, as accumulate() reads it.
  int (*value_bytes)(int channels);
  /// What the kernels count for each channel, as they step the prefetcher.
  int stepping_bytes;
  /// Whether accumulate() takes a Carry.
  bool carries = false;
};

/// The kernels for one element type of the queries, and one format of the cache.
struct Kernels {
  int lanes;
  int min_wide_rows;
  /// What the products must be multiplied by to make up for the way that the cache is widened.
  float gain;

  /// For few rows: vectors run along the channels, and K and V are widened in registers.
  Products narrow;
  /// As `narrow`, for a task with one panel, which gains nothing by staging a tile.
  Products single;
  /// For many rows: vectors run along the rows.
  Products wide;
  /// As `wide`, in the quickest order of sums.
  struct {
    Stager stage_keys;
    decltype(Products::pack) pack;
    decltype(Products::score) score;
  } indexer;

  /// `to = from / scale`, in the cache's format.
  void (*write_key)(const std::byte* from, float scale, std::byte* to, int count, int latent);
  decltype(write_key) write_value;
  /// If the format stores rows rotated, this turns a sum of them back. Else it is null.
  void (*rotate_back)(float* row, int count);

  /// These may write up to four vectors past the scores.
  void (*cap_scores)(float* scores, int count, float cap);
  void (*add_alibi)(float* scores, int keys, int width, const Alibi& alibi);
  /// `totals[key] += sum over rows of weights[row] * max(score, 0)`, for a wide panel.
  void (*add_rectified)(const float* scores, int keys, int width, const float* weights,
                        float* totals);
  /// Turns `keys` scores of each row into weights, and brings the state up to date.
  void (*softmax)(float* scores, int keys, int width, SoftmaxState& state);

  /// `to = from` and `to = from / divisor`, between the queries' element type and float.
  void (*widen)(const std::byte* from, float* to, int count);
  void (*store)(const float* from, std::byte* to, int count);
  void (*store_quotient)(const float* from, float divisor, std::byte* to, int count);
  /// `to = to * a + from * b`.
  void (*blend)(float* to, float a, const float* from, float b, int count);
};

struct FormatKernels {
  Kernels float32;
  Kernels bfloat16;
  Kernels float16;
  /// For bfloat16 queries and output. These may round values and weights to bfloat16 too.
  Kernels all_bfloat16;
};

struct KernelSet {
  /// By KvFormat. Those of a format that the CPU lacks are null.
  FormatKernels formats[std::size(detail::kFormats)];
};

}  // namespace octavo::cpu
