// The CUDA back end's paged operations. Their arguments have met core's rules. Each checks
// those of support.h, and then only puts work on the queue.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "core/store.h"
#include "cuda/runtime.h"
#include "cuda/step.h"
#include "octavo/batch.h"
#include "octavo/description.h"
#include "octavo/plan.h"

namespace octavo::cuda {

/// Checks that the device can run a plan, and returns its limits with max_threads filled in.
Limits resolve(const Check& check, const LayerSpec& spec, Limits limits);

void bind(Queue& queue, const Step& step, const Batch& batch, bool split);

/// The checked arguments of one call of run.
struct Problem {
  const View& q;
  const View& k_cache;
  const View& v_cache;
  const std::optional<View>& indices;
  float scale;
  const RunOptions& options;
  const MutableView& out;
};

void run(Queue& queue, const Step& step, const Problem& problem);

/// Stores the step's own tokens.
void append(Queue& queue, const Step& step, std::initializer_list<Store> stores);

/// Stores each token in its slot.
void append(const Check& check, const LayerSpec& spec, std::initializer_list<Store> stores,
            View slots);

void merge(const Check& check, std::span<const View> outs, std::span<const View> lses,
           const MutableView& out, const MutableView& lse);

/// Waits for the stream.
Description describe(const Check& check, const Step& step);

}  // namespace octavo::cuda
