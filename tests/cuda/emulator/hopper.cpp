#include "emulator/hopper.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "emulator/instructions.h"

namespace octavo::emulator {
namespace {

struct NumberedBarrier {
  int arrived = 0;
  int phase = 0;
  bool any = false;
  bool result = false;  // Of the last phase.
};

struct Mbarrier {
  int count = 0;
  int missing = 0;
  int phase = 0;
  int late = 0;  // Arrivals that wait for copies.

  void arrive() {
    if (--missing > 0) return;
    missing = count;
    ++phase;
  }
};

struct LateArrival {
  Mbarrier* barrier;
  int copies;  // How many its thread had started.
};

struct Background {
  std::deque<LateArrival> arrivals;
  std::deque<std::pair<Product, int>> products;  // Each with its group.
  int groups = 0;
};

std::array<NumberedBarrier, 16> numbered;
std::map<const void*, Mbarrier> mbarriers;
std::map<int, Background> backgrounds;  // By thread.

Mbarrier& mbarrier_at(const void* address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fault("uses an mbarrier before its init");
  return found->second;
}

struct Arrival {
  int barrier;
  int threads;
  bool vote;
  bool waits;
};

void meet_at_barrier(const Collective& collective, Arrival arrival, Site site) {
  meet(collective, &arrival, site);
}

void arrive_as_warp(void* const (&lanes)[kLanes]) {
  const Arrival& own = *static_cast<Arrival*>(lanes[0]);
  NumberedBarrier& barrier = numbered.at(own.barrier);
  for (void* lane : lanes) barrier.any |= static_cast<Arrival*>(lane)->vote;
  const int phase = barrier.phase;
  barrier.arrived += kLanes;
  if (barrier.arrived == own.threads) barrier = {0, phase + 1, false, barrier.any};
  if (own.waits) suspend([&barrier, phase] { return barrier.phase != phase; });
}

constexpr Collective kSyncThreads{"sync_threads", arrive_as_warp};
constexpr Collective kSignalThreads{"signal_threads", arrive_as_warp};
constexpr Collective kAnyThread{"any_thread", arrive_as_warp};

// A thread's copies land in order, so its earlier arrivals come too.
void settle(const Mbarrier& barrier) {
  for (auto& [thread, background] : backgrounds) {
    auto& arrivals = background.arrivals;
    while (barrier.late > 0 &&
           std::ranges::find(arrivals, &barrier, &LateArrival::barrier) != arrivals.end()) {
      const auto [first, copies] = arrivals.front();
      arrivals.pop_front();
      land_copies(thread, copies);
      --first->late;
      first->arrive();
    }
  }
}

struct PhaseWait {
  Mbarrier* barrier;
  int parity;
  bool is_over;
};

void poll(void* const (&lanes)[kLanes]) {
  const auto [barrier, parity, _] = *static_cast<PhaseWait*>(lanes[0]);
  const auto is_over = [barrier = barrier, parity = parity] {
    return barrier->phase % 2 != parity;
  };
  if (!is_over()) settle(*barrier);
  for (void* lane : lanes) static_cast<PhaseWait*>(lane)->is_over = is_over();
  if (!is_over()) suspend([is_over, barrier = barrier] { return is_over() || barrier->late > 0; });
}

constexpr Collective kWaitForPhase{"wait_for_phase", poll};

// Eight channels of a matrix in the layout with a swizzle of 128 bytes.
void read_chunk(DType dtype, std::uint32_t matrix, int row, int channel, float* to) {
  const std::uint32_t start = (matrix & 0x3fff) << 4;
  const std::uint32_t strip_bytes = matrix >> 16 << 4;
  std::uint32_t at = start + (row * 128) + (channel / 64 * strip_bytes) + (channel % 64 * 2);
  at ^= (at >> 7 & 7) << 4;
  std::uint16_t chunk[8];
  check_shared(place.shared.data() + at, sizeof chunk, Site::here());
  std::memcpy(chunk, place.shared.data() + at, sizeof chunk);
  for (int i = 0; i < 8; ++i) to[i] = widen(dtype, chunk[i]);
}

// A warp's 16 rows of a product.
void carry_out(const Product (&lanes)[kLanes]) {
  const Product& first = lanes[0];
  Matrices m;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (first.weights != nullptr) {
      m.set_a(first.dtype, lane, lanes[lane].weights);
    } else {
      const int row = (place.thread / kLanes % 4 * 16) + (lane / 2);
      read_chunk(first.dtype, first.a, row, lane % 2 * 8, &m.a[lane / 2][lane % 2 * 8]);
    }
  }
  // Most warps of a short task have only rows of zeros.
  const bool is_zero = std::ranges::all_of(m.a, [](const auto& row) {
    return std::ranges::all_of(row, [](float x) { return x == 0; });
  });
  for (int n = 0; n < first.columns / 8; ++n) {
    bool is_finite = true;
    for (int i = 0; i < 16; ++i) {
      float chunk[8];
      const bool transposed = first.weights == nullptr;
      read_chunk(first.dtype, first.b, transposed ? (8 * n) + (i / 2) : i,
                 transposed ? i % 2 * 8 : 8 * n, chunk);
      for (int j = 0; j < 8; ++j) {
        m.b[transposed ? (i % 2 * 8) + j : i][transposed ? i / 2 : j] = chunk[j];
        is_finite &= std::isfinite(chunk[j]);
      }
    }
    for (int lane = 0; lane < kLanes && !first.adds; ++lane)
      std::ranges::fill(lanes[lane].sums[n], 0);
    if (is_zero && is_finite) continue;
    for (int lane = 0; lane < kLanes; ++lane) m.set_sums(lane, lanes[lane].sums[n]);
    multiply(m);
    for (int lane = 0; lane < kLanes; ++lane) m.get_sums(lane, lanes[lane].sums[n]);
  }
}

void finish_products(void* const (&pending)[kLanes]) {
  const int first_thread = place.thread / kLanes * kLanes;
  const Background& first = backgrounds[first_thread];
  const int groups = first.groups - *static_cast<int*>(pending[0]);
  while (!first.products.empty() && first.products.front().second < groups) {
    Product lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& products = backgrounds[first_thread + lane].products;
      lanes[lane] = products.front().first;
      products.pop_front();
    }
    carry_out(lanes);
  }
}

constexpr Collective kWaitProducts{"wait_products", finish_products};

}  // namespace

void begin_hopper_block() {
  numbered = {};
  mbarriers.clear();
  backgrounds.clear();
}

void sync_threads(int barrier, int threads, Site site) {
  if (!is_dropped(kSyncThreads, site))
    meet_at_barrier(kSyncThreads, {barrier, threads, false, true}, site);
}

void signal_threads(int barrier, int threads, Site site) {
  meet_at_barrier(kSignalThreads, {barrier, threads, false, false}, site);
}

bool any_thread(int barrier, int threads, bool vote, Site site) {
  meet_at_barrier(kAnyThread, {barrier, threads, vote, true}, site);
  return numbered.at(barrier).result;
}

void init_mbarrier(const void* barrier, int count, Site site) {
  check_shared(barrier, 8, site);
  mbarriers[barrier] = {.count = count, .missing = count};
}

void arrive(const void* barrier) { mbarrier_at(barrier).arrive(); }

void arrive_after_copies(const void* barrier) {
  Mbarrier& own = mbarrier_at(barrier);
  ++own.late;
  backgrounds[place.thread].arrivals.push_back({&own, copies_started()});
}

void wait_for_phase(const void* barrier, int parity, Site site) {
  // Without this wait, a loop over tasks might never end. So it fails where it would have waited.
  if (is_dropped(kWaitForPhase, site) && mbarrier_at(barrier).phase % 2 == parity)
    fault("goes on before the end of an mbarrier's phase");
  for (PhaseWait wait{&mbarrier_at(barrier), parity, false}; !wait.is_over;)
    meet(kWaitForPhase, &wait, site);
}

void start_product(const Product& product) {
  Background& own = backgrounds[place.thread];
  own.products.emplace_back(product, own.groups);
}

void commit_products() { ++backgrounds[place.thread].groups; }

void wait_products(int pending, Site site) {
  if (!is_dropped(kWaitProducts, site)) meet(kWaitProducts, &pending, site);
}

}  // namespace octavo::emulator
