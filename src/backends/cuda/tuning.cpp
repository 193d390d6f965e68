#include "backends/cuda/tuning.h"

#include <algorithm>
#include <optional>

#include "backends/cuda/backend.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/tiling.h"
#include "base/check.h"

namespace octavo::cuda {
namespace {

struct Field {
  const char* name;
  std::int32_t Tuning::* member;
  std::int32_t least;
  std::int32_t most;
  std::int32_t step = 1;
};

constexpr Field kFields[] = {
    {"narrow_limit", &Tuning::narrow_limit, 0, 128},
    {"medium_percent", &Tuning::medium_percent, 0, 400},
    {"segment", &Tuning::segment, kMostTileKeys, 1 << 16, kMostTileKeys},
    {"sparse_segment", &Tuning::sparse_segment, kMostTileKeys, 1 << 16, kMostTileKeys},
    {"worker_percent", &Tuning::worker_percent, 1, 400},
    {"tasks_per_worker", &Tuning::tasks_per_worker, 1, 64},
    {"rows_per_load", &Tuning::rows_per_load, 1, 1024},
    {"hopper", &Tuning::hopper, 0, 1},
};

std::optional<Tuning> overridden;

Tuning tuning_of(Device device) {
  Tuning tuning = overridden ? *overridden : table_row(architecture(device));
  if (!runs_hopper_kernels(device)) tuning.hopper = 0;
  return tuning;
}

}  // namespace

Tuning tuning_of(const StepPlan& plan) {
  Tuning tuning = tuning_of(plan.limits.device);
  const auto* layer = std::get_if<AttentionLayer>(&plan.layer);
  if (layer != nullptr && (!head_size(*layer).has_hopper_kernel() || layer->format().rotated))
    tuning.hopper = 0;
  return tuning;
}

NamedTuning override_tuning(const NamedTuning& fields) {
  const Check check("override_tuning");
  Tuning tuning = table_row(architecture(current_device(check)));
  for (const auto& [name, value] : fields) {
    const Field* const field = std::ranges::find(kFields, name, &Field::name);
    if (field == std::end(kFields)) check.fail("there is no field '", name, "'");
    check.range(field->name, value, field->least, field->most);
    if (value % field->step != 0)
      check.fail(name, " is ", value, ", but must be a multiple of ", field->step);
    tuning.*field->member = value;
  }
  overridden = fields.empty() ? std::nullopt : std::optional(tuning);
  tuning = tuning_of(current_device(check));
  NamedTuning row;
  for (const Field& field : kFields) row[field.name] = tuning.*field.member;
  return row;
}

}  // namespace octavo::cuda
