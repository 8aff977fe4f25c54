// What the launches of all Hopper products share.
#pragma once

#include <cstdint>

#include "cuda/sm90/params.h"

namespace octad::cuda::sm90 {

bool has_tma_output(const Matrix& out);

/// The kernels step from one row of scales to the next by a 32-bit count of bytes.
inline bool has_near_scales(const ScaledMatrix& q) { return q.scales.row_stride < int64_t{1} << 30; }

/// The parameters that follow from the plan and the extents. Those of the operands are left to fill in.
KernelParams common_params(const Plan& plan, int64_t k, const Matrix& bias, const Matrix& out);

/// Those and the operands', but for the tensor maps.
KernelParams operand_params(const Product& product, const Plan& plan);
KernelParams operand_params(const WeightOnlyProduct& product, const Plan& plan);

CUtensorMap output_map_of(const Matrix& out, const Plan& plan);

void launch_plan(const Plan& plan, DType activations, const KernelParams& params, void* stream);

}  // namespace octad::cuda::sm90
