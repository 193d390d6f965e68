// What each kernel of the paged operations takes. A view of rank 0 is an absent array.
#pragma once

#include <cstdint>

#include "backends/cuda/runtime.h"
#include "backends/cuda/step.h"
#include "base/access.h"

namespace octavo::cuda {

/// Divides numbers from 0 to 2^31 - 1 with one multiplication.
class Divisor {
 public:
  explicit Divisor(std::int64_t divisor) : value(static_cast<std::int32_t>(divisor)) {
    while (std::int64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = static_cast<std::uint32_t>(ceil_div<std::uint64_t>(1ULL << shift_, divisor));
  }

  friend OCTAVO_PORTABLE std::int32_t operator/(std::int32_t number, const Divisor& divisor) {
    const std::uint64_t product =
        std::uint64_t{static_cast<std::uint32_t>(number)} * divisor.factor_;
    return static_cast<std::int32_t>(product >> divisor.shift_);
  }

  std::int32_t value;

 private:
  std::uint32_t factor_;
  int shift_ = 31;
};

/// One number for all heads, unless there is an array of them.
struct PerHead {
  float number = 0;
  View array = {};

  OCTAVO_PORTABLE float operator[](std::int64_t head) const {
    return array.rank == 0 ? number : float_at(array, array.shape[0] == 1 ? 0 : head);
  }
};

// bind is three kernels. The first finds each sequence's tokens, and the second reads each
// sequence. Both serve every layer. The third schedules, and is the layer's own.

struct ReadArguments {
  DeviceStep step;
  BatchArrays batch;
};

struct TallyArguments : ReadArguments {};

struct ScheduleArguments {
  AttentionStep step;
};

struct CopySlotsArguments {
  DeviceStep step;
  MutableView out;
};

/// Turns a sparse step's indices into the step's lists of slots.
struct ListArguments {
  AttentionStep step;
  ListArrays arrays;
  std::int32_t first_extra_slot;
  std::int64_t rows;  ///< The fewest rows of any array that has one for each token.
};

/// Where finished rows go.
struct Output {
  MutableView out;
  MutableView lse;
  PerHead sinks;
  PerHead v_scale;
  std::int64_t rows;  ///< The fewest rows of any array that has one for each token.
};

/// What the attention kernels need to follow the step's lists.
struct ListedKeys {
  std::int32_t lists_per_token;
  /// The slots of the extra cache are numbered after those of the layer's own.
  std::int32_t first_extra_slot;
  View extra_cache;
  View extra_scales;
  Divisor extra_block_size;
};

struct AttendArguments {
  AttentionStep step;
  View q;
  View k_cache;
  View v_cache;  ///< For a latent in FP8, its scales.
  Divisor group;
  Divisor block_size;
  float scale;
  PerHead k_scale;
  View alibi_slopes;
  Output output;
  ListedKeys listed;
};

/// Folds the partials of split sequences, and clears the rows of padding.
struct FinishArguments {
  /// A warp folds this many channels of one row.
  static constexpr int kWarpChannels = 128;
  static constexpr int kWarps = 4;

  AttentionStep step;
  Output output;
};

/// Rotates the rows of the live tokens as the integer formats do, or back. It may work in place.
struct RotateArguments {
  DeviceStep step;
  View from;
  MutableView to;
  bool back;
  std::int64_t rows;  ///< The fewest rows of any array that has one for each token.
};

/// Copies append_kv's slots, with kNoSlot for a bad one and for all but the last of equal ones.
struct SlotArguments {
  View slots;
  std::int64_t end;
  Claims claims;
  std::int64_t* kept;
};

struct AppendArguments {
  struct Part {
    View rows;
    MutableView cache;
    PerHead scale;
  };

  Part parts[2];
  KvFormat format;
  Divisor block_size;
  const std::int64_t* slots = nullptr;
  Step::Header* header = nullptr;  ///< Without one, every row counts.
  std::uint64_t seal = 0;
};

struct MergeArguments {
  static constexpr int kMaxParts = 64;

  /// Strides are in bytes, for tokens and for heads.
  struct Rows {
    const std::byte* data;
    std::int64_t strides[2];
  };

  Rows outs[kMaxParts];
  Rows lses[kMaxParts];
  int parts;
  DType dtype;
  MutableView out;
  MutableView lse;
};

Kernel kernel_for(const TallyArguments&);
Kernel kernel_for(const ReadArguments&);
Kernel kernel_for(const ScheduleArguments&);
Kernel kernel_for(const CopySlotsArguments&);
Kernel kernel_for(const ListArguments&);
Kernel kernel_for(const FinishArguments&);
Kernel kernel_for(const RotateArguments&);
Kernel kernel_for(const SlotArguments&);
Kernel kernel_for(const AppendArguments&);
Kernel kernel_for(const MergeArguments&);

/// Each size of key has a file of its own, so that they compile side by side.
template <int kKeyChannels>
Kernel attend_kernel(const AttentionLayer& spec);
template <int kKeyChannels>
Kernel hopper_kernel(const AttentionLayer& spec);

Kernel attend_kernel(const AttentionLayer& spec, const Tuning& tuning);
inline Kernel kernel_for(const AttendArguments& call) {
  return attend_kernel(call.step.spec, call.step.tuning);
}

}  // namespace octavo::cuda
