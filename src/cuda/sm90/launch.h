// What the launches of all Hopper products share.
#pragma once

#include <cstdint>

#include "cuda/sm90/params.h"

namespace octad::cuda::sm90 {

bool has_tma_output(const Matrix& out);

/// The parameters that follow from the plan and the extents. Those of the operands are left to fill in.
KernelParams common_params(const Plan& plan, int64_t k, const Matrix& bias, const Matrix& out);

void launch_plan(const Plan& plan, DType activations, const KernelParams& params, void* stream);

}  // namespace octad::cuda::sm90
