#pragma once

#include "cuda/runtime.h"
#include "formats/operands.h"
#include "formats/weight_only.h"

namespace octad::cuda::sm80 {

/// Any product on any GPU, at any strides. Leaves a float `a` unquantized. Always batch-invariant.
void launch_general(const Product& product, const Queue& queue);

/// For float32 activations in the order of the packed columns.
void launch_general(const WeightOnlyProduct& product, const Queue& queue);

}  // namespace octad::cuda::sm80
