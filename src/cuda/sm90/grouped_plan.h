// Kernel selection for grouped products on Hopper.
#pragma once

#include "cuda/bundles.h"
#include "cuda/sm90/plan.h"

namespace octad::cuda::sm90 {

/// Every plan for one expert's `problem`, whose M does not count. None splits K, so all with the same `summing` give
/// the same bits.
std::vector<Plan> legal_grouped_plans(const Problem& problem, const Spread& spread, const DeviceProperties& device);

Plan choose_grouped_plan(const Problem& problem, const Spread& spread, const DeviceProperties& device);

}  // namespace octad::cuda::sm90
