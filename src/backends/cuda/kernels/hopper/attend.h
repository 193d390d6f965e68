// Paged attention for sm_90. As in the portable kernel, blocks stay resident and take the step's
// tasks as they come free. Here a block has a multiprocessor to itself, and three warpgroups: one
// producer that loads, and two consumers that multiply. Decode and prefill run the same code.
#pragma once

#include "backends/cuda/kernels/hopper/consumer.h"
#include "backends/cuda/kernels/hopper/producer.h"

namespace octavo::cuda {
namespace hopper {

template <DType kType, HeadSize kHead, Storage kStorage>
struct AttendTasks {
  using Arguments = AttendArguments;
  using Shared = Channel<kType, kHead, kStorage>;
  static constexpr bool kNeedsHopper = true;
  static constexpr int kThreads = kConsumerThreads + kGroupThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kSharedBytes = Shared::kBytes;
  // Each thread starts with 168.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters = 224;

  OCTAVO_DEVICE static void run(const Arguments& call) {
    Shared::open();
    ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    if (const int group = uniform(ptx::thread_index() / kGroupThreads); group == kConsumers) {
      ptx::shrink_registers<kProducerRegisters>();
      Producer<kType, kHead, kStorage>(call).run();
    } else {
      ptx::grow_registers<kConsumerRegisters>();
      consume(call, group);
    }
  }

  OCTAVO_DEVICE static void consume(const Arguments& call, int group) {
    using Worker = Consumer<kType, kHead, kStorage>;
    // The first turn is the first consumer's.
    if (Worker::kTakesTurns && group == 1) ptx::signal_threads(kTurn, kConsumerThreads);
    typename Shared::Slot next;
    for (typename Shared::Item task;; task.advance()) {
      Shared::rest().task.full.wait(task.is_odd());
      CurrentItem& item = Shared::item(task);
      const int rows = uniform(item.rows);
      if (rows == 0) return;
      if (group < Shared::consumers_of(rows)) {
        ptx::fence_for_products();
        Worker(call, item, rows, group, next).run();
      } else {
        next.skip(uniform(Shared::slots_of(item)));
        Worker::release_queries();
      }
    }
  }
};

}  // namespace hopper

template <int kKeyChannels>
Kernel hopper_kernel(const AttentionLayer& spec) {
  return attention_kernel_of<hopper::AttendTasks, kKeyChannels>(spec);
}

}  // namespace octavo::cuda
