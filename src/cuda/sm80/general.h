#pragma once

#include "cuda/runtime.h"
#include "cuda/sm80/params.h"
#include "formats/operands.h"
#include "formats/weight_only.h"

namespace octad::cuda::sm80 {

/// A block takes this many tokens and weight rows.
constexpr int kGeneralTile = 32;

/// Any product on any GPU, at any strides. Leaves a float `a` unquantized. Always batch-invariant.
void launch_general(const Product& product, const Queue& queue);

/// For float32 activations in the order of the packed columns.
void launch_general(const WeightOnlyProduct& product, const Queue& queue);

/// Either kind for each expert, or 16-bit weights by floats of their type or float32. `first` is the first expert's.
void launch_general(const Task& first, const Experts& experts, int64_t blocks, const Queue& queue);

}  // namespace octad::cuda::sm80
