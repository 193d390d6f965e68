#include "backends/cpu/probes.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "backends/cpu/dispatch.h"
#include "backends/cpu/prefetcher.h"
#include "backends/cpu/workers.h"

namespace octavo::cpu {
namespace {

// Several shares a thread, so that a slow thread holds a probe up no more than it does attention.
// Each share starts its streams anew, so a share of memory is not much smaller than kShareBytes.
constexpr std::int64_t kSharesPerThread = 32;
constexpr std::int64_t kShareBytes = 512 << 10;

/// Each stream walks an equal run of `pieces`. A prefetch crosses into the stream's later pieces.
template <int kCount, bool kPrefetch, bool kUpdate>
std::uint64_t walk_streams(std::uint8_t* layer, std::span<const std::int64_t> pieces,
                           std::int64_t piece_bytes, int lines_ahead) {
  const std::int64_t run = std::ssize(pieces) / kCount;
  const std::int64_t lines = ceil_div(piece_bytes, kCacheLine);
  std::uint64_t sum = 0;
  // Touches `count` lines from `line` of each stream's piece, and prefetches as many of another.
  const auto touch = [&](std::int64_t piece, std::int64_t line, std::int64_t later_piece,
                         std::int64_t later_line, std::int64_t count) {
    std::uint8_t* now[kCount];
    const std::uint8_t* later[kCount];
    for (int stream = 0; stream < kCount; ++stream) {
      const std::int64_t* own = pieces.data() + (stream * run);
      now[stream] = layer + (own[piece] * piece_bytes) + (line * kCacheLine);
      later[stream] =
          layer + (own[std::min(later_piece, run - 1)] * piece_bytes) + (later_line * kCacheLine);
    }
    std::uint64_t own_sum = 0;
    for (std::int64_t i = 0; i < count * kCacheLine; i += kCacheLine) {
#pragma GCC unroll 8
      for (int stream = 0; stream < kCount; ++stream) {
        if constexpr (kPrefetch) __builtin_prefetch(later[stream] + i);
        own_sum += now[stream][i];
        if constexpr (kUpdate) now[stream][i] ^= 1;
      }
    }
    sum += own_sum;
  };
  const std::int64_t whole = lines_ahead / lines;
  const std::int64_t rest = lines_ahead % lines;
  for (std::int64_t piece = 0; piece < run; ++piece) {
    touch(piece, 0, piece + whole, rest, lines - rest);
    if (rest > 0) touch(piece, lines - rest, piece + whole + 1, 0, rest);
  }
  return sum;
}

template <int kCount, bool kUpdate>
std::uint64_t walk_share(std::uint8_t* layer, std::span<const std::int64_t> pieces,
                         std::int64_t piece_bytes, int lines_ahead) {
  const auto walk =
      lines_ahead > 0 ? walk_streams<kCount, true, kUpdate> : walk_streams<kCount, false, kUpdate>;
  const auto left_over = pieces.last(pieces.size() % kCount);
  return walk(layer, pieces, piece_bytes, lines_ahead) +
         walk_streams<1, false, kUpdate>(layer, left_over, piece_bytes, 0);
}

}  // namespace

void multiply_registers(std::int64_t flops, bool bfloat16) {
  const auto multiply = bfloat16 ? probes().multiply_bfloat16 : probes().multiply_float32;
  const Workers workers{Context(Check("probe"))};
  const std::int64_t shares = kSharesPerThread * workers.count;
  workers.for_each(shares, [&](std::int64_t, int) { multiply(0.5F, flops / shares); });
}

MemoryProbe::MemoryProbe(std::span<std::uint8_t> memory, std::int64_t layer_bytes,
                         std::int64_t piece_bytes, std::vector<std::vector<std::int64_t>> lists)
    : memory_(memory),
      layer_bytes_(layer_bytes),
      piece_bytes_(piece_bytes),
      lists_(std::move(lists)) {
  const Check check("MemoryProbe");
  check.range("layer_bytes", layer_bytes, 1, std::ssize(memory), "the size of memory");
  check.range("piece_bytes", piece_bytes, 1, layer_bytes, "layer_bytes");
  if (lists_.empty()) check.fail("lists is empty, but must hold a list of pieces");
  for (const auto& list : lists_) {
    for (const std::int64_t piece : list)
      check.range("a piece", piece, 0, (layer_bytes / piece_bytes) - 1, "a layer's last piece");
  }
}

std::uint64_t MemoryProbe::read(Pace pace) { return touch<false>(pace); }

void MemoryProbe::update(Pace pace) { touch<true>(pace); }

template <bool kUpdate>
std::uint64_t MemoryProbe::touch(Pace pace) {
  const Check check("MemoryProbe");
  if (pace.streams != 4 && pace.streams != 8)
    check.fail("streams is ", pace.streams, ", but must be 4 or 8");
  check.range("lines_ahead", pace.lines_ahead, 0, kShareBytes / kCacheLine);
  const auto walk_one = pace.streams == 4 ? walk_share<4, kUpdate> : walk_share<8, kUpdate>;

  const std::int64_t layers = std::ssize(memory_) / layer_bytes_;
  std::uint8_t* layer = memory_.data() + (calls_ % layers * layer_bytes_);
  const std::span<const std::int64_t> list = lists_[calls_++ % std::ssize(lists_)];
  const std::int64_t bytes = std::ssize(list) * piece_bytes_;

  const Workers workers{Context(check)};
  const std::int64_t each =
      std::clamp<std::int64_t>(bytes / workers.count / kShareBytes, 1, kSharesPerThread);
  const std::int64_t shares = std::min(each * workers.count, ceil_div(bytes, Workers::kGrainBytes));
  // Only the last share has pieces left over from its streams.
  const auto start = [&](std::int64_t share) -> std::int64_t {
    if (share == shares) return std::ssize(list);
    return std::ssize(list) / pace.streams * share / shares * pace.streams;
  };
  std::atomic<std::uint64_t> sum{0};
  workers.for_each(shares, [&](std::int64_t share, int) {
    const auto own = list.subspan(start(share), start(share + 1) - start(share));
    sum += walk_one(layer, own, piece_bytes_, pace.lines_ahead);
  });
  return sum;
}

}  // namespace octavo::cpu
