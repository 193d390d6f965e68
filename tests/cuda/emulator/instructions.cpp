#include "emulator/instructions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "../../cpp/numbers.h"

#ifdef __x86_64__
#define OCTAVO_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define OCTAVO_VECTORIZED
#endif

namespace octavo::emulator {
namespace {

// Has `kPerform(of)` called once for the warp, where `of(lane)` is that lane's operands.
template <auto kPerform, class Operands>
void together(const char* name, Operands& operands, Site site) {
  static const Collective kCollective{
      name, [](void* const(&all)[kLanes]) {
        kPerform([&](int lane) -> Operands& { return *static_cast<Operands*>(all[lane]); });
      }};
  meet(kCollective, &operands, site);
}

template <class T, int kSize>
std::array<T, kSize> table(auto entry) {
  std::array<T, kSize> entries;
  for (int i = 0; i < kSize; ++i) entries[i] = static_cast<T>(entry(i));
  return entries;
}

const test::HalfFormat kHalf(DType::kFloat16);
const auto kHalves = table<float, 1 << 16>([](int bits) { return kHalf.decode(bits); });
const auto kFp8AsHalves =
    table<std::uint32_t, 256>([](int code) { return kHalf.encode(test::decode_fp8(code)); });

struct Rows {
  std::uint32_t* to;
  const std::byte* row;
};

template <bool kTransposed>
void load(std::uint32_t (&to)[4], const void* row, Site site) {
  check_shared(row, 16, site);
  Rows operands{to, static_cast<const std::byte*>(row)};
  together<[](auto of) {
    std::uint16_t rows[4][8][8];
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(rows[lane / 8][lane % 8], of(lane).row, 16);
    for (int lane = 0; lane < kLanes; ++lane) {
      const int i = lane / 4;
      const int j = 2 * (lane % 4);
      for (int m = 0; m < 4; ++m) {
        const auto at = [&](int k) -> std::uint32_t {
          return kTransposed ? rows[m][k][i] : rows[m][i][k];
        };
        of(lane).to[m] = at(j) | (at(j + 1) << 16);
      }
    }
  }>(kTransposed ? "load_transposed" : "load_matrices", operands, site);
}

// Tensor cores add as Fasi, Higham, Mikaitis and Pranesh found ("Numerical behavior of NVIDIA
// tensor cores", 2021). Products are exact. Several of them and the sum so far are cut to the last
// place of the largest, and their sum is cut to float32. These are an A100's figures.
constexpr int kTermsAtOnce = 8;
constexpr int kFractionBits = 24;

using Floats = Matrices::Row;
using Ints [[gnu::vector_size(32)]] = std::int32_t;

OCTAVO_VECTORIZED void multiply_vectorized(Matrices& m) {
  constexpr int kExponent = 0xff << 23;
  for (int first = 0; first < 16; first += kTermsAtOnce) {
    for (int i = 0; i < 16; ++i) {
      Floats terms[kTermsAtOnce + 1] = {m.sums[i]};
      for (int k = 0; k < kTermsAtOnce; ++k) terms[k + 1] = m.a[i][first + k] * m.b[first + k];
      Ints largest = {};
      Floats rounded = {};
      for (const Floats& term : terms) {
        const Ints exponent = reinterpret_cast<Ints>(term) & kExponent;
        largest = exponent > largest ? exponent : largest;
        rounded += term;
      }
      // Infinity, NaN and sums next to zero are left to the host's arithmetic.
      const Ints ordinary = (largest > (kFractionBits << 23)) & (largest < kExponent);
      const auto unit = reinterpret_cast<Floats>(largest - (kFractionBits << 23));
      const Floats per_unit = 1 / unit;
      Ints units = {};
      for (const Floats& term : terms)
        units += __builtin_convertvector(ordinary ? term * per_unit : Floats{}, Ints);
      const Floats nearest = __builtin_convertvector(units, Floats);
      const Ints excess = __builtin_convertvector(nearest, Ints) - units;
      const Ints rounded_up = units > 0 ? excess > 0 : excess < 0;  // -1 where true
      const auto cut = reinterpret_cast<Floats>(reinterpret_cast<Ints>(nearest) + rounded_up);
      m.sums[i] = ordinary ? cut * unit : rounded;
    }
  }
}

struct Fragments {
  float* sums;
  const std::uint32_t* a;
  std::uint64_t b;
};

template <DType kType>
void mma_of(Fragments operands, Site site) {
  together<[](auto of) {
    Matrices m;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Fragments& own = of(lane);
      m.set_a(kType, lane, own.a);
      m.set_sums(lane, own.sums);
      for (int i = 0; i < 4; ++i)
        m.b[(2 * (lane % 4)) + (i % 2) + (8 * (i / 2))][lane / 4] = widen(kType, own.b >> (16 * i));
    }
    multiply(m);
    for (int lane = 0; lane < kLanes; ++lane) m.get_sums(lane, of(lane).sums);
  }>("mma", operands, site);
}

}  // namespace

void Matrices::set_a(DType dtype, int lane, const std::uint32_t* fragment) {
  for (int i = 0; i < 8; ++i) {
    a[(lane / 4) + (8 * (i / 2 % 2))][(2 * (lane % 4)) + (i % 2) + (8 * (i / 4))] =
        widen(dtype, fragment[i / 2] >> (16 * (i % 2)));
  }
}

void Matrices::set_sums(int lane, const float* fragment) {
  for (int i = 0; i < 4; ++i)
    sums[(lane / 4) + (8 * (i / 2))][(2 * (lane % 4)) + (i % 2)] = fragment[i];
}

void Matrices::get_sums(int lane, float* fragment) const {
  for (int i = 0; i < 4; ++i)
    fragment[i] = sums[(lane / 4) + (8 * (i / 2))][(2 * (lane % 4)) + (i % 2)];
}

void multiply(Matrices& m) { multiply_vectorized(m); }

std::uint32_t ballot(bool vote, Site site) {
  std::uint32_t votes = vote ? 1 : 0;
  together<[](auto of) {
    std::uint32_t all = 0;
    for (int lane = 0; lane < kLanes; ++lane) all |= of(lane) << lane;
    for (int lane = 0; lane < kLanes; ++lane) of(lane) = all;
  }>("ballot", votes, site);
  return votes;
}

std::uint64_t shuffle(std::uint64_t value, int lane, Site site) {
  struct {
    std::uint64_t given;
    int source;
    std::uint64_t taken;
  } operands{value, lane & (kLanes - 1), 0};
  together<[](auto of) {
    for (int i = 0; i < kLanes; ++i) of(i).taken = of(of(i).source).given;
  }>("shuffle", operands, site);
  return operands.taken;
}

void load_matrices(std::uint32_t (&to)[4], const void* row, Site site) {
  load<false>(to, row, site);
}

void load_transposed(std::uint32_t (&to)[4], const void* row, Site site) {
  load<true>(to, row, site);
}

void mma(DType dtype, float (&sums)[4], const std::uint32_t (&a)[4], std::uint64_t b, Site site) {
  if (dtype == DType::kBFloat16) return mma_of<DType::kBFloat16>({sums, a, b}, site);
  mma_of<DType::kFloat16>({sums, a, b}, site);
}

std::uint32_t narrow(DType dtype, float value) {
  const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(x); };
  const auto without = [](int places, std::uint32_t x) {
    return (x + (1 << (places - 1)) - 1 + ((x >> places) & 1)) >> places;
  };
  if (std::isnan(value)) return 0x7fff;
  if (dtype == DType::kBFloat16) return without(16, bits(value));
  const float size = std::min(std::abs(value), 0x1p16F);
  // The last place of 0.5 is that of a subnormal half.
  return (std::signbit(value) ? 0x8000 : 0) |
         (size < 0x1p-14F ? bits(size + 0.5F) - bits(0.5F) : without(13, bits(size * 0x1p-112F)));
}

float widen(DType dtype, std::uint32_t bits) {
  return dtype == DType::kFloat16 ? kHalves[bits & 0xffff] : std::bit_cast<float>(bits << 16);
}

std::uint32_t pack_e4m3(float first, float second) {
  const auto code = [](float value) { return std::isnan(value) ? 0x7f : test::encode_fp8(value); };
  return code(first) | (code(second) << 8);
}

std::uint32_t e4m3_to_halves(std::uint32_t codes) {
  return kFp8AsHalves[codes & 0xff] | (kFp8AsHalves[(codes >> 8) & 0xff] << 16);
}

}  // namespace octavo::emulator
