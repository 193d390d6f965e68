// The host's side of the CUDA runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "base/context.h"

namespace octavo::cuda {

/// A compiled kernel. Each takes one struct, beside which `kernel_for(arguments)` is declared.
struct Kernel {
  const void* entry;
  int threads;
  int shared_bytes;
};

/// What every supported GPU lets a block have: sm_86, sm_89 and sm_120 stop here.
inline constexpr int kMaxSharedBytes = 99 << 10;
inline constexpr int kHopperSharedBytes = 227 << 10;

/// A warpgroup is four neighbouring warps.
inline constexpr int kGroupThreads = 128;

/// When a kernel's blocks may start.
enum class Start : std::uint8_t {
  kInOrder,
  /// While the kernel before it runs, which hides the launch. The kernel must call
  /// ptx::wait_for_earlier_kernels(), and only code that was built for sm_90 has that.
  kEarly,
};

/// A GPU's compute capability, such as 90.
int architecture(Device device);

/// Whether the GPU is an sm_90, and the kernels were built for it.
bool runs_hopper_kernels(Device device);

/// The caller's stream on the call's GPU, for the length of one call.
/// A failure of the driver throws std::runtime_error.
class Queue {
 public:
  explicit Queue(const Context& context);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  [[nodiscard]] const Check& check() const { return check_; }

  /// With no blocks, it does nothing.
  template <class Arguments>
  void launch(std::int64_t blocks, const Arguments& arguments,
              Start start = Start::kInOrder) const {
    static_assert(std::is_trivially_copyable_v<Arguments> && sizeof arguments <= 4096);
    if (blocks > 0) launch(kernel_for(arguments), blocks, &arguments, start);
  }

  /// How many blocks of a kernel the whole GPU holds at once, up to kMaxThreads.
  [[nodiscard]] int resident_blocks(const Kernel& kernel) const;

  /// Memory for the work that this queue launches, on a multiple of 256 bytes.
  std::byte* allocate(std::size_t bytes);

  /// Points each view that is on the host at a copy on the device, all in one transfer that does
  /// not wait for the stream. The host's arrays are free again on return. A graph cannot hold that,
  /// so it is refused during capture.
  void upload(std::span<View* const> views);

  /// Waits for the stream.
  void download(void* to, const void* from, std::size_t bytes) const;

 private:
  void launch(const Kernel& kernel, std::int64_t blocks, const void* arguments, Start start) const;

  Check check_;
  void* stream_;
  const StreamScope::Allocator* lend_;
  int outer_device_ = 0;
  std::vector<void*> allocations_;
};

}  // namespace octavo::cuda
