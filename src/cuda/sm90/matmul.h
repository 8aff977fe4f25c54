// The 8-bit products on Hopper, from checked operands to launches.
#pragma once

#include <cstddef>
#include <string_view>

#include "cuda/sm90/plan.h"
#include "formats/operands.h"
#include "octad/context.h"

namespace octad::cuda::sm90 {

/// Loads every kernel on the current device, and fills in `resident_clusters`.
void load_kernels(DeviceProperties& device);

/// Why these kernels cannot take the product; empty if they can. It never depends on M or on the strides of `a`, so a
/// row takes the same path in every batch.
std::string_view obstacle(const Product& product);

Problem problem_of(const Product& product, bool batch_invariant);

/// Runs any legal plan of the product's problem. The workspace holds `staging_bytes` if the plan stages its input.
void run(const Product& product, const Plan& plan, const Context& context);

}  // namespace octad::cuda::sm90
