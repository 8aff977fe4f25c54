#pragma once

#include "cuda/runtime.h"
#include "formats/operands.h"

namespace octad::cuda::sm80 {

/// Any product on any GPU, at any strides. Leaves a float `a` unquantized. Always batch-invariant.
void launch_general(const Product& product, const Queue& queue);

}  // namespace octad::cuda::sm80
