#pragma once

#include "cuda/sm90/plan.h"

namespace octad::cuda::sm90 {

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device);

}  // namespace octad::cuda::sm90
