// What the folder of each operation supplies to the CPU back end.
#pragma once

#include "backends/cpu/step.h"

namespace octavo::cpu {

/// The scratch that a layer needs beyond the step itself.
struct Needs {
  std::size_t shared_bytes = 0;     ///< For results that pass from one task to another.
  std::size_t workspace_bytes = 0;  ///< For each worker.
};

Needs needs_of(const AttentionLayer& layer, const Limits& limits);
Needs needs_of(const IndexerSpec& layer, const Limits& limits);
Needs needs_of(const ScanLayer& layer, const Limits& limits);
Needs needs_of(const Conv1dSpec& layer, const Limits& limits);
inline Needs needs_of(const Paging& /*layer*/, const Limits& /*limits*/) { return {}; }

/// The last part of bind, for attention and for the recurrent layers.
void schedule_attention(const HostStep& step);
void schedule_states(const HostStep& step);

// Each checks the table entries that it will use, and throws before it writes.
void run(const Context& context, const Append& append);
void run(const Context& context, const CopySlots& copy);
void run(const Context& context, const Attend& operation);
void run(const Context& context, const Merge& merge);
void run(const Context& context, const SelectKeys& problem);
void run(const Context& context, const Scan& scan);
void run(const Context& context, const Convolve& operation);

// These need no step.
void run(const Context& context, const Linear& linear);
void run(const Context& context, const RmsNorm& norm);
void run(const Context& context, const Activate& activate);
void run(const Context& context, const Rotate& rotate);
void run(const Context& context, const AddRows& add);
void run(const Context& context, const CopyRows& copy);
void run(const Context& context, const LogSoftmax& softmax);

}  // namespace octavo::cpu
