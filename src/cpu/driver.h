// The attention loop: one task, from its queries to its finished rows.
#pragma once

#include <cstddef>

#include "core/schedule.h"
#include "cpu/problem.h"

namespace octavo::cpu {

void attend(const Problem& problem, const Task& task, std::byte* workspace);

}  // namespace octavo::cpu
