// Holds ptx.h to the PTX manual. It is built for the emulator and for GPUs, so that one run on a
// GPU vouches for both. It needs no GoogleTest, which a machine with a GPU may lack.

#include <cmath>
#include <cstdio>

#include "../cpp/numbers.h"
#include "launch.h"

namespace octavo::cuda::test {
namespace {

int failures = 0;

void expect(const char* what, int index, double got, double wanted) {
  if (got == wanted || (std::isnan(got) && std::isnan(wanted))) return;
  if (++failures <= 20)
    std::printf("%s, case %d: %a, but should be %a\n", what, index, got, wanted);
}

struct Warp {
  static constexpr int kThreads = kLanes;
  static constexpr int kSharedBytes = 512;
};

// Small integers without a symmetry, whose products and sums are exact.
constexpr int a_at(int row, int k) { return (((row * 37) + (k * k * 11) + (row * k)) % 61) - 30; }
constexpr int b_at(int k, int column) { return (((k * 23) + (column * column * 7)) % 53) - 26; }
constexpr int c_at(int row, int column) { return (1000 * row) + column; }

// "Matrix Fragments for mma.m16n8k16 with floating point type", for element i of a lane.
constexpr int a_row(int lane, int i) { return (lane >> 2) + (i < 2 || (4 <= i && i < 6) ? 0 : 8); }
constexpr int a_column(int lane, int i) { return (lane % 4 * 2) + (i & 1) + (i < 4 ? 0 : 8); }
constexpr int b_row(int lane, int i) { return (lane % 4 * 2) + (i & 1) + (i < 2 ? 0 : 8); }
constexpr int b_column(int lane) { return lane >> 2; }
constexpr int c_row(int lane, int i) { return (lane >> 2) + (i < 2 ? 0 : 8); }
constexpr int c_column(int lane, int i) { return (lane % 4 * 2) + (i & 1); }

template <DType kType>
struct Product : Warp {
  struct Result {
    float sums[kLanes][4];
    float cut[kLanes][4];
  };

  OCTAVO_DEVICE static void run(Result& result) {
    const int lane = lane_index();
    const auto a = [&](int i) {
      return ptx::pack<kType>(a_at(a_row(lane, i), a_column(lane, i)),
                              a_at(a_row(lane, i + 1), a_column(lane, i + 1)));
    };
    const auto b = [&](int i) {
      return ptx::pack<kType>(b_at(b_row(lane, i), b_column(lane)),
                              b_at(b_row(lane, i + 1), b_column(lane)));
    };
    for (int i = 0; i < 4; ++i) result.sums[lane][i] = c_at(c_row(lane, i), c_column(lane, i));
    ptx::mma<kType>(result.sums[lane], {a(0), a(2), a(4), a(6)}, b(0), b(2));

    // Sixteen terms that together make a last place of the sum, and each too small to count.
    const std::uint32_t quarters = ptx::pack<kType>(0.25F, 0.25F);
    for (float& sum : result.cut[lane]) sum = 0x1p23F;
    ptx::mma<kType>(result.cut[lane], {quarters, quarters, quarters, quarters}, quarters, quarters);
  }

  static void check() {
    const Result result = launch<Product>();
    for (int n = 0; n < kLanes * 4; ++n) {
      const int row = c_row(n / 4, n % 4);
      const int column = c_column(n / 4, n % 4);
      int sum = c_at(row, column);
      for (int k = 0; k < 16; ++k) sum += a_at(row, k) * b_at(k, column);
      expect("mma", n, result.sums[n / 4][n % 4], sum);
      expect("mma's truncation", n, result.cut[n / 4][n % 4], 0x1p23);
    }
  }
};

// "Warp-level matrix load instruction: ldmatrix". Each element of shared memory holds its index.
struct Matrices : Warp {
  struct Result {
    std::uint32_t plain[kLanes][4];
    std::uint32_t transposed[kLanes][4];
  };

  /// The first element of the row that a lane names.
  static constexpr int start(int lane) { return (lane * 5) % kLanes * 8; }

  OCTAVO_DEVICE static void run(Result& result) {
    auto* const elements = reinterpret_cast<std::uint16_t*>(ptx::shared_memory());
    const int lane = lane_index();
    for (int i = lane; i < 256; i += kLanes) elements[i] = static_cast<std::uint16_t>(i);
    ptx::sync_warp();
    ptx::load_matrices(result.plain[lane], elements + start(lane));
    ptx::load_transposed(result.transposed[lane], elements + start(lane));
  }

  static void check() {
    const Result result = launch<Matrices>();
    for (int n = 0; n < kLanes * 8; ++n) {
      const int lane = n / 8;
      const int matrix = n % 8 / 2;
      const int along = (2 * (lane % 4)) + (n % 2);
      const auto element = [&](const auto& all) {
        return all[lane][matrix] << (n % 2 ? 0 : 16) >> 16;
      };
      expect("ldmatrix", n, element(result.plain), start((8 * matrix) + (lane / 4)) + along);
      expect("ldmatrix.trans", n, element(result.transposed),
             start((8 * matrix) + along) + (lane / 4));
    }
  }
};

struct Exchanges : Warp {
  struct Result {
    std::int64_t shuffled[kLanes];
    float crossed[kLanes];
    std::uint32_t votes[kLanes];
    Words given[kLanes];
    Words copied[kLanes];
  };

  OCTAVO_DEVICE static void run(Result& result) {
    const int lane = lane_index();
    result.shuffled[lane] = ptx::shuffle(std::int64_t{lane} << 40, lane + 3);
    result.crossed[lane] = ptx::shuffle_xor(static_cast<float>(lane), 5);
    result.votes[lane] = ptx::ballot(lane % 4 == 1);
    result.given[lane] = {{1, 2, 3, static_cast<std::uint32_t>(lane)}};
    ptx::sync_block();
    std::byte* const own = ptx::shared_memory() + (16 * lane);
    ptx::copy_async(own, &result.given[lane], lane % 2 == 1);
    ptx::commit_copies();
    ptx::wait_copies<0>();
    result.copied[lane] = ptx::load<Words>(own);
  }

  static void check() {
    const Result result = launch<Exchanges>();
    for (int lane = 0; lane < kLanes; ++lane) {
      expect("shuffle", lane, result.shuffled[lane], std::ldexp((lane + 3) % kLanes, 40));
      expect("shuffle_xor", lane, result.crossed[lane], lane ^ 5);
      expect("ballot", lane, result.votes[lane], 0x22222222);
      expect("cp.async", lane, result.copied[lane].at[3], lane % 2 * lane);
    }
  }
};

struct Conversions : Warp {
  struct Result {
    float decoded[256][2];
    std::uint32_t codes[256];
    std::uint32_t packed[2];
    float powers[4];
  };

  OCTAVO_DEVICE static void run(Result& result) {
    for (int code = lane_index(); code < 256; code += kLanes) {
      const std::uint32_t halves = ptx::e4m3_to_halves(code | ((255 - code) << 8));
      float (&pair)[2] = result.decoded[code];
      pair[0] = ptx::widen<DType::kFloat16>(halves);
      pair[1] = ptx::widen<DType::kFloat16>(halves >> 16);
      result.codes[code] = ptx::pack_e4m3(pair[0] * 1.0625F, pair[1] * 3);
    }
    if (lane_index() != 0) return;
    // Ties, of which the first rounds down and the second up.
    result.packed[0] = ptx::pack<DType::kBFloat16>(0x1.01p0F, -0x1.03p0F);
    result.packed[1] = ptx::pack<DType::kFloat16>(0x1.002p0F, -0x1.006p0F);
    result.powers[0] = ptx::exp2(0);
    result.powers[1] = ptx::exp2(-130);
    result.powers[2] = ptx::exp2(-INFINITY);
    result.powers[3] = ptx::exp2(NAN);
  }

  static void check() {
    using octavo::test::decode_fp8;
    const Result result = launch<Conversions>();
    for (int n = 0; n < 512; ++n) {
      const double value = decode_fp8(n % 2 ? 255 - (n / 2) : n / 2);
      expect("e4m3_to_halves", n, result.decoded[n / 2][n % 2], value);
      expect("pack_e4m3", n, decode_fp8(result.codes[n / 2] >> (n % 2 * 8)),
             octavo::test::round_to(DType::kFloat8E4M3, value * (n % 2 ? 3 : 1.0625)));
    }
    expect("pack", 0, result.packed[0], 0xbf823f80);
    expect("pack", 1, result.packed[1], 0xbc023c00);
    const double powers[] = {1, 0, 0, NAN};
    for (int i = 0; i < 4; ++i) expect("exp2", i, result.powers[i], powers[i]);
  }
};

}  // namespace
}  // namespace octavo::cuda::test

int main() {
  using namespace octavo;
  using namespace octavo::cuda::test;
  if (const cuda::Status status = cuda::status(); status.devices.empty()) {
    std::printf("skipped: %s\n", status.problem.c_str());
    return 77;
  }
  Product<DType::kBFloat16>::check();
  Product<DType::kFloat16>::check();
  Matrices::check();
  Exchanges::check();
  Conversions::check();
  std::printf("%d failures\n", failures);
  return failures == 0 ? 0 : 1;
}
