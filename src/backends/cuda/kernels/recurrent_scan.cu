// The gated delta rule and Mamba2's scan. Both take, for each token,
//
//   u = rate (v - decay S^T k),  or just rate v for Mamba2
//   out = decay S^T q + (q . k) u + skip v
//   S = decay S + k u^T
//
// Both sums read the old state, so the shuffles of one hide behind the arithmetic of the other.
// With a decay for each key channel, the state decays first, and `decay` above is 1.
// While a block steps through a chunk of tokens, the next is on its way to shared memory.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/kernels/recurrent_state.h"

namespace octavo::cuda {
namespace {

template <DType kType>
OCTAVO_DEVICE Floats load_quad(const std::byte* row, int index) {
  if constexpr (kType == DType::kFloat32) {
    return ptx::load<Floats>(row + (index * sizeof(float)));
  } else {
    const auto bits = ptx::load<std::uint64_t>(row + (index * sizeof(std::uint16_t)));
    Floats quad;
    OCTAVO_UNROLL
    for (int i = 0; i < kQuad; ++i)
      quad.at[i] = ptx::widen<kType>(static_cast<std::uint32_t>(bits >> (16 * i)));
    return quad;
  }
}

// The dot products of a token's query and key.
struct Dots {
  float query = 0;  // q . q
  float key = 0;    // k . k
  float both = 0;   // q . k
};

template <int kKeys, ScanRule kRule>
class ScanHead {
  static constexpr bool kDelta = kRule != ScanRule::kMamba2;
  static constexpr bool kChannelDecay = kRule == ScanRule::kChannelDelta;
  using Slice = StateSlice<kKeys, kDelta>;
  static constexpr int kValues = ScanArguments::kValues;

 public:
  using Arguments = ScanArguments;
  static constexpr int kThreads = kValues / Slice::kValues * kLanes;

 private:
  // A crew of threads fetches and prepares each token of a chunk, a quad each in turn.
  static constexpr int kCrew = kValues / kQuad;
  static constexpr int kChunkTokens = kThreads / kCrew;

  // A token's rows as they lie in the arrays.
  struct Raw {
    alignas(Words) std::byte query[kKeys * sizeof(float)];
    std::byte key[kKeys * sizeof(float)];
    std::byte value[kValues * sizeof(float)];
  };

  // The rest of it, which waits in registers.
  struct Gates {
    Fetched rate;
    Fetched log_decay;
    std::int32_t save;
  };

  // The scales of q and k are folded into these, and the vectors stay as they came.
  struct alignas(Words) Factors {
    float decay;
    float recall;  // Of S^T k.
    float rate;
    float overlap;  // q . k
    float scale;
    std::int32_t save;
  };

  struct Token {
    alignas(Floats) float query[kKeys];
    float key[kKeys];
    float value[kValues];
    float out[kValues];
    Factors factors;
  };

  struct Shared {
    Raw raw[kChunkTokens];
    Token tokens[kChunkTokens];
  };

  struct SharedWithDecays : Shared {
    alignas(Words) std::byte raw_log_decays[kChunkTokens][kKeys * sizeof(float)];
    float decays[kChunkTokens][kKeys];
  };
  using Memory = std::conditional_t<kChannelDecay, SharedWithDecays, Shared>;

 public:
  // Decode needs about 16 KiB of loads in flight on each multiprocessor, which is one block's state
  // at 128 keys. Several more cover the time that each spends on other things.
  static constexpr int kMinBlocks = kKeys <= 128 ? 6 : 4;
  static constexpr int kSharedBytes = sizeof(Memory);

  OCTAVO_DEVICE static void run(const Arguments& in) {
    const int strips = ceil_div(in.value.shape[2], kValues);
    run_jobs<kThreads>(in.jobs, [&](const RecurrentStep::Piece& piece, int part) {
      ScanHead(in, part / strips, part % strips * kValues).step_through(piece);
    });
  }

 private:
  OCTAVO_DEVICE ScanHead(const Arguments& in, int head, int first_value)
      : in_(in),
        head_(head),
        key_head_(head / (in.value.shape[1] / in.key.shape[1])),
        first_value_(first_value) {}

  OCTAVO_DEVICE static Memory& shared() { return *reinterpret_cast<Memory*>(ptx::shared_memory()); }
  OCTAVO_DEVICE static int crew() { return ptx::thread_index() / kCrew; }
  OCTAVO_DEVICE static int member() { return ptx::thread_index() % kCrew; }

  // Asks for the crew's token of the chunk that starts at `first`.
  [[nodiscard]] OCTAVO_DEVICE Gates fetch(int first, int end) const {
    const int token = std::min(first + crew(), end - 1);
    if (first + crew() < end) {
      const auto stage = [&](std::byte* to, int room, const FloatInput& array, int head,
                             int column) {
        const int size = (kChannelDecay ? array : in_.value).element_bytes;
        stage_row<kCrew>(to, room * size, array.at(token, head, column),
                         (array.shape[2] - column) * size, member());
      };
      Raw& raw = shared().raw[crew()];
      stage(raw.query, kKeys, in_.query, key_head_, 0);
      stage(raw.key, kKeys, in_.key, key_head_, 0);
      stage(raw.value, kValues, in_.value, head_, first_value_);
      if constexpr (kChannelDecay)
        stage(shared().raw_log_decays[crew()], kKeys, in_.log_decay, head_, 0);
    }
    ptx::commit_copies();
    // These load even past the end: under a condition, the warp would wait for them at once.
    return {.rate = {in_.rate.at(token, head_), in_.rate.dtype},
            .log_decay = {in_.log_decay.at(token, head_), in_.log_decay.dtype},
            .save = in_.jobs.step.save_slot(token)};
  }

  template <DType kType>
  OCTAVO_DEVICE static Dots widen(const Raw& raw, Token& token) {
    const int own = member() * kQuad;
    const Floats value = load_quad<kType>(raw.value, own);
    Dots sums;
    OCTAVO_UNROLL
    for (int first = 0; first < kKeys; first += kCrew * kQuad) {
      const Floats query = load_quad<kType>(raw.query, first + own);
      const Floats key = load_quad<kType>(raw.key, first + own);
      ptx::store(token.query + first + own, query);
      ptx::store(token.key + first + own, key);
      OCTAVO_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        sums.query = std::fma(query.at[i], query.at[i], sums.query);
        sums.key = std::fma(key.at[i], key.at[i], sums.key);
        sums.both = std::fma(query.at[i], key.at[i], sums.both);
      }
    }
    ptx::store(token.value + own, value);
    return sums;
  }

  OCTAVO_DEVICE void prepare_decays() const {
    const DType dtype = in_.log_decay.dtype;
    const std::byte* const raw = shared().raw_log_decays[crew()];
    OCTAVO_NO_UNROLL
    for (int key = member() * kQuad; key < kKeys; key += kCrew * kQuad) {
      Floats quad = dtype == DType::kBFloat16  ? load_quad<DType::kBFloat16>(raw, key)
                    : dtype == DType::kFloat16 ? load_quad<DType::kFloat16>(raw, key)
                                               : load_quad<DType::kFloat32>(raw, key);
      OCTAVO_UNROLL
      for (float& decay : quad.at) decay = std::exp(decay);
      ptx::store(shared().decays[crew()] + key, quad);
    }
  }

  // Readies the crew's token. One past the sequence's end holds anything, and is never stepped.
  OCTAVO_DEVICE void prepare(const Gates& gates) const {
    constexpr float kEpsilon = 1e-6F;
    const DType dtype = in_.value.dtype;
    const Raw& raw = shared().raw[crew()];
    Token& token = shared().tokens[crew()];
    Dots sums = dtype == DType::kBFloat16  ? widen<DType::kBFloat16>(raw, token)
                : dtype == DType::kFloat16 ? widen<DType::kFloat16>(raw, token)
                                           : widen<DType::kFloat32>(raw, token);
    OCTAVO_UNROLL
    for (int mask = 1; mask < kCrew; mask *= 2) {
      sums.both += ptx::shuffle_xor(sums.both, mask);
      if constexpr (kDelta) {
        sums.query += ptx::shuffle_xor(sums.query, mask);
        sums.key += ptx::shuffle_xor(sums.key, mask);
      }
    }
    if constexpr (kChannelDecay) prepare_decays();
    if (member() != 0) return;
    float scale = in_.scale;
    float key_scale = 1;
    if (kDelta && in_.normalize) {
      scale /= std::sqrt(sums.query + kEpsilon);
      key_scale /= std::sqrt(sums.key + kEpsilon);
    }
    const float rate = gates.rate.widen(in_.rate.dtype);
    const float decay =
        kChannelDecay ? 1
                      : std::exp(gates.log_decay.widen(in_.log_decay.dtype) * (kDelta ? 1 : rate));
    token.factors = {.decay = decay,
                     .recall = -decay * key_scale,
                     .rate = rate * key_scale,
                     .overlap = sums.both,
                     .scale = scale,
                     .save = gates.save};
  }

  OCTAVO_DEVICE static void step(Slice& state, int index) {
    Token& token = shared().tokens[index];
    const int own = (warp_index() * Slice::kValues) + Slice::own_value();
    const Factors factors = token.factors;
    const float decay = kChannelDecay ? 1 : factors.decay;
    if constexpr (kChannelDecay) state.fade(shared().decays[index]);
    const Floats recalled = kDelta ? state.read(token.key) : Floats{};
    const Floats answer = state.read(token.query);
    float update = token.value[own];
    if constexpr (kDelta) update = std::fma(factors.recall, Slice::total(recalled), update);
    update *= factors.rate;
    state.write(decay, token.key, update);
    const float sum = std::fma(factors.overlap, update, decay * Slice::total(answer));
    if (Slice::is_first()) token.out[own] = factors.scale * sum;
    if (factors.save >= 0) state.store(factors.save);
  }

  // Writes the output of the crew's token of the chunk that starts at `first`.
  OCTAVO_DEVICE void finish(int first, int end, const Fetched& skip) const {
    if (first + crew() >= end) return;
    const FloatOutput& out = in_.jobs.out;
    const Token& token = shared().tokens[crew()];
    std::byte* const row = out.at(first + crew(), head_, first_value_);
    OCTAVO_UNROLL
    for (int i = member(); i < member() + kValues; i += kCrew) {
      const float result = kDelta
                               ? token.out[i]
                               : std::fma(skip.widen(in_.skip.dtype), token.value[i], token.out[i]);
      if (first_value_ + i < out.shape[2])
        store_float(row + (i * out.element_bytes), out.dtype, result);
    }
  }

  OCTAVO_DEVICE void step_through(const RecurrentStep::Piece& piece) const {
    const int end = piece.end_token;
    Gates gates = fetch(piece.first_token, end);
    Fetched skip;
    if (!kDelta && in_.skip.data != nullptr) skip = {in_.skip.at(head_), in_.skip.dtype};
    Slice state(in_.jobs.state, head_, first_value_ + (warp_index() * Slice::kValues));
    if (piece.start_slot >= 0) state.load(piece.start_slot);

    for (int first = piece.first_token; first < end; first += kChunkTokens) {
      // A crew lies within a warp, and only the steps read another crew's token.
      ptx::wait_copies<0>();
      ptx::sync_warp();
      prepare(gates);
      ptx::sync_block();
      gates = fetch(first + kChunkTokens, end);
      const int count = std::min(end - first, int{kChunkTokens});
      OCTAVO_NO_UNROLL
      for (int t = 0; t < count; ++t) step(state, t);
      ptx::sync_block();
      finish(first, end, skip);
    }
  }

  const Arguments& in_;
  int head_;
  int key_head_;
  int first_value_;
};

template <int kKeys>
Kernel kernel_for_keys(ScanRule rule) {
  if (rule == ScanRule::kMamba2) return kernel_of<ScanHead<kKeys, ScanRule::kMamba2>>();
  if (rule == ScanRule::kDelta) return kernel_of<ScanHead<kKeys, ScanRule::kDelta>>();
  return kernel_of<ScanHead<kKeys, ScanRule::kChannelDelta>>();
}

}  // namespace

Kernel scan_kernel(std::int64_t keys, ScanRule rule) {
  if (keys <= 64) return kernel_for_keys<64>(rule);
  return keys <= 128 ? kernel_for_keys<128>(rule) : kernel_for_keys<kMaxStateKeys>(rule);
}

}  // namespace octavo::cuda
