#include "emulator/block.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <sstream>
#include <string_view>
#include <tuple>

#include "base/arithmetic.h"
#include "emulator/fiber.h"
#include "emulator/hopper.h"
#include "emulator/memory.h"

namespace octavo::emulator {
namespace {

// The odd part keeps the tops of the stacks out of each other's cache sets.
constexpr std::size_t kStackBytes = (256 << 10) + (7 * 64);
constexpr std::size_t kSharedWindow = 256 << 10;
constexpr std::size_t kCopyBytes = 16;

constexpr Collective kExit{"the end of the kernel", nullptr};
constexpr Collective kSyncBlock{"sync_block", nullptr};
constexpr Collective kSyncWarp{"sync_warp", [](void* const (&)[kLanes]) {}};
constexpr Collective kWait{"wait_copies", nullptr};

// Where a thread stands.
struct Stop {
  const Collective* collective = nullptr;
  Site site;

  [[nodiscard]] bool is(const Stop& other) const {
    return collective == other.collective && site.line == other.site.line &&
           (site.file == other.site.file || std::strcmp(site.file, other.site.file) == 0);
  }
  bool operator<(const Stop& other) const {
    return std::tie(site.line, site.file) < std::tie(other.site.line, other.site.file);
  }
};

std::ostream& operator<<(std::ostream& out, Site site) {
  const std::string_view file = site.file;
  return out << file.substr(file.rfind('/') + 1) << ':' << site.line;
}

std::ostream& operator<<(std::ostream& out, const Stop& stop) {
  out << stop.collective->name;
  return stop.site.line == 0 ? out : out << " at " << stop.site;
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  std::size_t bytes;
  int group;
  Site site;
};

struct Thread {
  Fiber fiber;
  int next;  // In its warp's ring.
  int groups;
  int landed;
  std::vector<Copy> copies;  // Those in flight.
};

struct Warp {
  bool is_at_block_meeting = false;
  std::function<bool()> is_ready;  // Empty unless it is suspended.
  Stop stop;

  [[nodiscard]] bool can_run() const { return !is_at_block_meeting && (!is_ready || is_ready()); }
};

// The first thread to arrive somewhere, and how many have.
struct Meeting {
  Stop stop;
  int first = 0;
  int arrived = 0;
};

std::span<std::byte> opened(std::span<std::byte> pages) {
  set_open(pages, true);
  return pages;
}

const std::span stacks = opened(reserve(kMaxThreads * kStackBytes));
// Shared memory ends with this window, which lies between addresses that fault.
const std::span window = opened(reserve(3 * kSharedWindow).subspan(kSharedWindow, kSharedWindow));

const Launch* launch;
std::array<Thread, kMaxThreads> threads;
std::vector<Warp> warps;
Fiber scheduler;
Meeting warp_meeting;
Meeting block_meeting;
void* warp_operands[kLanes];
std::string error;
std::mt19937 generator;
std::set<Stop> met;
Stop dropped;

void resume(int thread, Fiber& own) {
  place.thread = thread;
  own.switch_to(threads[thread].fiber);
}

void leave() { threads[place.thread].fiber.switch_to(scheduler); }

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  error = text("thread ", place.thread, " of block ", place.block, " of ", name_of(*launch->entry),
               ' ', parts...);
  leave();
  std::abort();
}

void arrive(Meeting& meeting, const Stop& stop, const char* failure) {
  if (meeting.arrived++ == 0) {
    meeting.stop = stop;
    meeting.first = place.thread;
  } else if (!stop.is(meeting.stop)) {
    fail(failure, ": it reaches ", stop, ", but thread ", meeting.first, " reaches ", meeting.stop);
  }
}

void check_untouched(const Copy& copy) {
  std::uint64_t words[2] = {~0ULL, ~0ULL};
  std::memcpy(words, copy.to, copy.bytes);
  if (~(words[0] & words[1]) != 0)
    fail("has a copy in flight from ", copy.site, ", whose destination was written meanwhile");
}

void check_aligned(const void* at, std::size_t bytes, Site site) {
  if ((reinterpret_cast<std::uintptr_t>(at) & (bytes - 1)) != 0)
    fail("uses a misaligned address at ", site, ": ", at, " is no multiple of ", bytes);
}

void start() {
  launch->entry->run(launch->arguments.data());
  for (const Copy& copy : threads[place.thread].copies) check_untouched(copy);
  meet(kExit, nullptr, {});
}

std::vector<int> shuffled(int count, int first = 0) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), first);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

void run_warp(int warp) {
  const std::vector lanes = shuffled(kLanes, warp * kLanes);
  for (int i = 0; i < kLanes; ++i) threads[lanes[i]].next = lanes[(i + 1) % kLanes];
  warp_meeting = {};
  warps[warp].is_ready = nullptr;
  resume(lanes[0], scheduler);
}

void run_warps() {
  if (std::ranges::none_of(warps, &Warp::can_run)) {
    const auto stuck = std::ranges::find(warps, false, &Warp::is_at_block_meeting);
    error = text("warp ", stuck - warps.begin(), " of block ", place.block, " of ",
                 name_of(*launch->entry), " waits for ever in ", stuck->stop);
  }
  for (const int warp : shuffled(launch->threads / kLanes)) {
    while (error.empty() && warps[warp].can_run()) run_warp(warp);
  }
}

void run_block() {
  std::memset(place.shared.data(), kPoison, round_up<std::size_t>(place.shared.size(), 128));
  for (int i = 0; i < launch->threads; ++i) {
    threads[i].fiber.restart(stacks.subspan(i * kStackBytes, kStackBytes), start);
    threads[i].copies.clear();
    threads[i].groups = threads[i].landed = 0;
  }
  begin_hopper_block();
  do {
    block_meeting = {};
    warps.assign(launch->threads / kLanes, {});
    while (error.empty() && block_meeting.arrived < std::ssize(warps)) run_warps();
  } while (error.empty() && block_meeting.stop.collective != &kExit);
}

// While it lives, a signal in a kernel ends the launch and not the process.
class Trap {
 public:
  explicit Trap(int signal) : signal_(signal) {
    struct sigaction action{};
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    action.sa_sigaction = [](int raised, siginfo_t* info, void*) {
      if (raised == SIGFPE) fail("divides an integer by zero");
      fail("uses an illegal address: ", info->si_addr);
    };
    sigaction(signal, &action, &outer_);
  }
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap() { sigaction(signal_, &outer_, nullptr); }

 private:
  int signal_;
  struct sigaction outer_{};
};

}  // namespace

std::string name_of(const Entry& kernel) {
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(kernel.body->name(), nullptr, nullptr, nullptr), std::free);
  return name.get();
}

std::string run(const Launch& next) {
  const Trap traps[] = {Trap(SIGSEGV), Trap(SIGBUS), Trap(SIGFPE)};
  launch = &next;
  error.clear();
  place.blocks = next.blocks;
  place.shared =
      window.last(round_up<std::size_t>(next.shared_bytes, 128)).first(next.shared_bytes);
  for (const int block : shuffled(next.blocks)) {
    place.block = block;
    run_block();
    if (!error.empty()) break;
  }
  return error;
}

void reset(std::uint32_t seed) {
  generator.seed(seed);
  met.clear();
  dropped = {};
}

std::vector<std::string> sites() {
  std::set<std::string> names;
  for (const Stop& stop : met) names.insert(text(stop));
  return {names.begin(), names.end()};
}

void drop(const std::string& site) {
  const auto found =
      std::ranges::find_if(met, [&](const Stop& stop) { return text(stop) == site; });
  dropped = found != met.end() ? *found : Stop{};
}

void meet(const Collective& collective, void* operands, Site site) {
  arrive(warp_meeting, {&collective, site}, "diverges from its warp");
  warp_operands[static_cast<unsigned>(place.thread) % kLanes] = operands;
  if (warp_meeting.arrived < kLanes) {
    Thread& own = threads[place.thread];
    resume(own.next, own.fiber);
    return;
  }
  Warp& warp = warps[place.thread / kLanes];
  warp.stop = {&collective, site};
  if (collective.perform != nullptr) {
    warp_meeting.arrived = 0;
    collective.perform(warp_operands);
  } else {
    arrive(block_meeting, warp.stop, "deadlocks its block");
    warp.is_at_block_meeting = true;
  }
  if (warp.is_at_block_meeting || warp.is_ready) leave();
}

void suspend(std::function<bool()> is_ready) {
  warps[place.thread / kLanes].is_ready = std::move(is_ready);
}

bool is_dropped(const Collective& collective, Site site) {
  const Stop stop{&collective, site};
  if (place.thread % kLanes == 0) met.insert(stop);
  return stop.is(dropped);
}

void fault(const char* what) { fail(what); }

void sync_warp(Site site) {
  if (!is_dropped(kSyncWarp, site)) meet(kSyncWarp, nullptr, site);
}

void sync_block(Site site) {
  if (!is_dropped(kSyncBlock, site)) meet(kSyncBlock, nullptr, site);
}

namespace {

void start_copy(void* shared, const void* global, std::size_t bytes, bool live, Site site) {
  check_shared(shared, bytes, site);
  check_aligned(global, bytes, site);
  if (live && !is_allocated(global, bytes))
    fail("uses an illegal address at ", site, ": ", global, " is outside device memory");
  std::memset(shared, kPoison, bytes);
  Thread& own = threads[place.thread];
  own.copies.push_back({shared, live ? global : nullptr, bytes, own.groups, site});
}

}  // namespace

void copy_async(void* shared, const void* global, bool live, Site site) {
  start_copy(shared, global, kCopyBytes, live, site);
}

void copy_word_async(void* shared, const void* global, bool live, Site site) {
  start_copy(shared, global, sizeof(std::uint32_t), live, site);
}

void commit_copies() { ++threads[place.thread].groups; }

void wait_copies(int pending, Site site) {
  if (is_dropped(kWait, site)) return;
  const Thread& own = threads[place.thread];
  const auto is_due = [&](const Copy& copy) { return copy.group < own.groups - pending; };
  land_copies(place.thread,
              own.landed + static_cast<int>(std::ranges::count_if(own.copies, is_due)));
}

int copies_started() {
  const Thread& own = threads[place.thread];
  return own.landed + static_cast<int>(own.copies.size());
}

void land_copies(int thread, int count) {
  constexpr std::byte kZeros[kCopyBytes] = {};
  Thread& own = threads[thread];
  auto copy = own.copies.begin();
  for (; own.landed < count; ++own.landed, ++copy) {
    check_untouched(*copy);
    std::memcpy(copy->to, copy->from != nullptr ? copy->from : kZeros, copy->bytes);
  }
  own.copies.erase(own.copies.begin(), copy);
}

void check_access(const void* at, std::size_t bytes, Site site) {
  check_aligned(at, bytes, site);
  if (!holds(place.shared, at, bytes) && !is_allocated(at, bytes) && !holds(stacks, at, bytes) &&
      !holds(launch->arguments, at, bytes))
    fail("uses an illegal address at ", site, ": ", at, " is outside shared and device memory");
}

void check_shared(const void* at, std::size_t bytes, Site site) {
  check_aligned(at, bytes, site);
  if (!holds(place.shared, at, bytes)) {
    fail("uses an illegal address at ", site, ": byte ",
         static_cast<const std::byte*>(at) - place.shared.data(), " of ", place.shared.size(),
         " of shared memory");
  }
}

}  // namespace octavo::emulator
