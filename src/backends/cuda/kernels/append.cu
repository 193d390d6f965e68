// Writes keys and values in a cache's format. A block takes a token, and a thread a chunk.

#include <algorithm>
#include <type_traits>

#include "backends/cuda/arguments.h"
#include "backends/cuda/kernels/chunk.h"
#include "backends/cuda/kernels/claims.h"
#include "backends/cuda/kernels/rotation.h"
#include "backends/cuda/kernels/team.h"
#include "backends/cuda/tiling.h"
#include "formats/fp8_ds_v4_mla.h"

namespace octavo::cuda {
namespace {

struct KeepSlots : TeamBody<SlotArguments, 1024> {
  OCTAVO_DEVICE static void run(const Arguments& call) {
    const std::int64_t tokens = call.slots.shape[0];
    const ClaimTable claims(Threads{}, call.claims, tokens);
    Threads::for_each(tokens, [&](std::int64_t token) {
      const std::int64_t slot = integer_at(call.slots, token);
      const bool good = slot >= 0 && slot < call.end;
      call.kept[token] = good ? slot : std::int64_t{kNoSlot};
      if (good) claims.claim(call.kept[token], static_cast<std::int32_t>(token));
    });
    Threads::for_each(tokens, [&](std::int64_t token) {
      std::int64_t& slot = call.kept[token];
      if (slot >= 0 && claims[slot].last != token) slot = kNoSlot;
    });
  }
};

struct AppendRows {
  using Arguments = AppendArguments;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = 8;
  static constexpr int kSharedBytes = 0;

  OCTAVO_DEVICE static void run(const Arguments& call) {
    ptx::let_next_kernel_start();
    std::int64_t tokens = call.parts[0].rows.shape[0];
    if (call.header != nullptr)
      tokens = is_usable(call.header, call.seal, tokens) ? call.header->tokens : 0;
    for (int token = ptx::block_index(); token < tokens; token += ptx::block_count()) {
      const auto slot = static_cast<std::int32_t>(call.slots[token]);
      if (slot < 0) {
        if ((slot == kNoPage || slot == kSharedSlot) && ptx::thread_index() == 0)
          report(call.header, {.kind = slot == kSharedSlot ? Fault::kSharedSlot : Fault::kOwnKeys,
                               .index = token});
        continue;
      }
      const std::int32_t page = slot / call.block_size;
      const std::int32_t row = slot - (page * call.block_size.value);
      if (call.format == KvFormat::kFp8DsV4Mla || call.format == KvFormat::kFp8DsV41Mla) {
        store_v4_record(call, token, page, row);
        continue;
      }
      OCTAVO_UNROLL
      for (const Arguments::Part& part : call.parts) {
        if (part.rows.rank == 0) continue;
        if (call.format == KvFormat::kFp8DsMla) {
          store_record(part.rows, token, address(part.cache, page, row));
        } else if (call.format == KvFormat::kK8V4 && &part != call.parts) {
          store_integers<4>(part, token, address(part.cache, page, row));
        } else if (call.format == KvFormat::kK8V4 || call.format == KvFormat::kInt8) {
          store_integers<8>(part, token, address(part.cache, page, row));
        } else {
          store_heads(part, call.format, token, address(part.cache, page, row));
        }
      }
    }
  }

  OCTAVO_DEVICE static void store_heads(const Arguments::Part& part, KvFormat format, int token,
                                        std::byte* heads) {
    const auto chunks = static_cast<int>(part.rows.shape[2] / kChunkChannels);
    for (int i = ptx::thread_index(); i < part.rows.shape[1] * chunks; i += kThreads) {
      const int head = i / chunks;
      const int chunk = i % chunks;
      const std::byte* from = address(part.rows, token, head);
      std::byte* to = heads + (head * stride_bytes(part.cache, 2));
      if (format == KvFormat::kPlain) {
        ptx::store(to + (chunk * sizeof(Words)), ptx::load<Words>(from + (chunk * sizeof(Words))));
      } else {
        ptx::store(to + (chunk * sizeof(Codes)),
                   Chunk::load(from, part.rows.dtype, chunk).encoded(part.scale[head]));
      }
    }
  }

  // A warp takes a head. It rotates the row anew for each pass, which keeps it out of local memory.
  template <int kBits>
  OCTAVO_DEVICE static void store_integers(const Arguments::Part& part, int token,
                                           std::byte* heads) {
    using Code = formats::IntegerCodes<kBits>;
    using Four = std::conditional_t<kBits == 8, std::uint32_t, std::uint16_t>;
    const auto channels = static_cast<int>(part.rows.shape[2]);
    for (int head = warp_index(); head < part.rows.shape[1]; head += kThreads / kLanes) {
      const auto rotated = [&](int start) {
        RowPiece piece(address(part.rows, token, head), part.rows.dtype, start, channels);
        piece.flip_signs(1 / static_cast<float>(formats::Rotation::block(channels)));
        piece.hadamard();
        return piece;
      };
      // The magnitude's bits, and below them the sign. As integers, NaN's bits are the largest.
      std::uint32_t extreme = 0;
      for (int start = 0; start < channels; start += RowPiece::kChannels) {
        const RowPiece piece = rotated(start);
        OCTAVO_UNROLL
        for (const float value : piece.values.at)
          extreme = std::max(extreme, (ptx::bits_of(value) << 1) | (value <= 0 ? 1 : 0));
      }
      OCTAVO_UNROLL
      for (int mask = 1; mask < kLanes; mask *= 2)
        extreme = std::max(extreme, ptx::shuffle_xor(extreme, mask));
      const float step =
          Code::scale_for(ptx::float_of(extreme >> 1), (extreme & 1) != 0, [&](float trial) {
            std::int32_t total = 0;
            for (int start = 0; start < channels; start += RowPiece::kChannels) {
              const RowPiece piece = rotated(start);
              OCTAVO_UNROLL
              for (const float value : piece.values.at) total += Code::error_of(value, trial);
            }
            OCTAVO_UNROLL
            for (int mask = 1; mask < kLanes; mask *= 2) total += ptx::shuffle_xor(total, mask);
            return total;
          });

      std::byte* const to = heads + (head * stride_bytes(part.cache, 2));
      for (int start = 0; start < channels; start += RowPiece::kChannels) {
        const RowPiece piece = rotated(start);
        std::uint32_t codes = 0;
        OCTAVO_UNROLL
        for (int i = 0; i < 4; ++i) codes |= Code::code_of(piece.values.at[i], step) << (i * kBits);
        if (piece.is_live()) ptx::store(to + (piece.first * kBits / 8), static_cast<Four>(codes));
      }
      if (lane_index() == 0) ptx::store(to + (channels * kBits / 8), step / part.scale[head]);
    }
  }

  // The scale of a record's group, whose `chunks` chunks lie in neighbouring lanes.
  OCTAVO_DEVICE static float group_scale(const Chunk& values, int chunks) {
    // As integers, NaN's bits are the largest.
    std::uint32_t largest = 0;
    OCTAVO_UNROLL
    for (const float value : values.at) largest = std::max(largest, ptx::bits_of(value) << 1 >> 1);
    for (int mask = 1; mask < chunks; mask *= 2)
      largest = std::max(largest, ptx::shuffle_xor(largest, mask));
    return formats::Fp8DsMla::scale_for(ptx::float_of(largest));
  }

  // The second part is the cache's scales. The bfloat16 channels' group gets a byte of 0 there.
  OCTAVO_DEVICE static void store_v4_record(const Arguments& call, int token, int page, int row) {
    const auto [coded, group] = formats::v4_layout(call.format);
    const View& rows = call.parts[0].rows;
    const int first = ptx::thread_index() * kChunkChannels;
    if (first >= formats::V4Layout::kChannels) return;
    const Chunk values = Chunk::load(address(rows, token), rows.dtype, ptx::thread_index());
    const float scale = group_scale(values, group / kChunkChannels);
    std::byte* const data = address(call.parts[0].cache, page, row);
    if (first < coded) {
      ptx::store(data + first, values.encoded(scale));
    } else {
      values.store(data + coded, DType::kBFloat16, (first - coded) / kChunkChannels);
    }
    if (first % group == 0) {
      ptx::store(address(call.parts[1].cache, page, row) + (first / group),
                 first < coded ? formats::E8M0::code_of(scale) : std::uint8_t{0});
    }
  }

  // Half a warp holds each group of the latent.
  OCTAVO_DEVICE static void store_record(const View& rows, int token, std::byte* record) {
    constexpr int kLatentChunks = kLatent / kChunkChannels;
    constexpr int kGroupChunks = formats::Fp8DsMla::kGroup / kChunkChannels;
    const int chunk = ptx::thread_index();
    if (chunk * kChunkChannels >= rows.shape[2]) return;
    const Chunk values = Chunk::load(address(rows, token), rows.dtype, chunk);
    if (chunk >= kLatentChunks) {
      return values.store(record + kRopeOffset, DType::kBFloat16, chunk - kLatentChunks);
    }
    const float scale = group_scale(values, kGroupChunks);
    ptx::store(record + (chunk * sizeof(Codes)), values.encoded(scale));
    if (chunk % kGroupChunks == 0)
      ptx::store(record + kLatent + (chunk / kGroupChunks * sizeof(float)), scale);
  }
};

}  // namespace

Kernel kernel_for(const SlotArguments&) { return kernel_of<KeepSlots>(); }
Kernel kernel_for(const AppendArguments&) { return kernel_of<AppendRows>(); }

}  // namespace octavo::cuda
