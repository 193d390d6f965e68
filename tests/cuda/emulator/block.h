// Runs a kernel with a fiber for each thread of a block.
//
// Blocks run one after another. A warp runs until it must wait for others before another starts,
// and a lane as far as the next instruction that needs its whole warp. All three orders are drawn
// at random, so a kernel that lacks a barrier reads NaN or stale data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <typeinfo>
#include <vector>

namespace octavo::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kMaxSharedBytes = 227 << 10;

/// A line of a kernel. Clang 14 has no std::source_location.
struct Site {
  const char* file = "";
  int line = 0;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

struct Entry {
  void (*run)(const void* arguments);
  std::size_t argument_bytes;
  int threads;
  const std::type_info* body;
};

struct Launch {
  const Entry* entry;
  int blocks;
  int threads;
  std::size_t shared_bytes;
  std::vector<std::byte> arguments;
};

std::string name_of(const Entry& kernel);

/// Returns the first error, which names its thread, or nothing.
std::string run(const Launch& launch);

/// Restarts the random orders, and forgets the sites that have been met or dropped.
void reset(std::uint32_t seed);

/// The barriers and waits that kernels have met, each as "name at file:line".
std::vector<std::string> sites();

/// Plants a fault: from now on, one of sites() does nothing. Any other text takes it out again.
void drop(const std::string& site);

// The rest is for the running thread.

struct Place {
  int thread;
  int block;
  int blocks;
  std::span<std::byte> shared;
};

inline Place place;

/// An instruction of a whole warp. The last lane to arrive carries it out for all.
struct Collective {
  const char* name;
  void (*perform)(void* const (&operands)[kLanes]);
};

void meet(const Collective& collective, void* operands, Site site);
/// For `perform`: the warp goes on only once `is_ready`.
void suspend(std::function<bool()> is_ready);
/// Notes a barrier or a wait among sites(), and says whether it is to do nothing.
bool is_dropped(const Collective& collective, Site site);
/// Ends the launch with an error.
[[noreturn]] void fault(const char* what);

void sync_warp(Site site = Site::here());
void sync_block(Site site = Site::here());

/// The destination is NaN from now until the wait, and nothing else may write it in between.
void copy_async(void* shared, const void* global, bool live, Site site = Site::here());
void copy_word_async(void* shared, const void* global, bool live, Site site = Site::here());
void commit_copies();
void wait_copies(int pending, Site site);
int copies_started();
/// Lands the first `count` of all copies that a thread has started.
void land_copies(int thread, int count);

/// `at` must be a multiple of `bytes`, in memory that a GPU's thread could reach.
void check_access(const void* at, std::size_t bytes, Site site);
void check_shared(const void* at, std::size_t bytes, Site site);

}  // namespace octavo::emulator
