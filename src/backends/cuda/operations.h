// The operations of the CUDA back end. Each checks the rules of support.h, and then only puts work
// on the queue.
#pragma once

#include "backends/cuda/runtime.h"
#include "backends/cuda/step.h"

namespace octavo::cuda {

void run(Queue& queue, const Append& append);
void run(Queue& queue, const CopySlots& copy);
void run(Queue& queue, const Attend& problem);
void run(Queue& queue, const Merge& merge);
void run(Queue& queue, const SelectKeys& problem);
void run(Queue& queue, const Scan& scan);
void run(Queue& queue, const Convolve& convolve);

}  // namespace octavo::cuda
