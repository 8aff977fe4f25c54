// Activations on their way through the workspace.
#pragma once

#include <cstddef>

#include "cuda/quantize/kernels.h"
#include "formats/operands.h"

namespace octad::cuda {

/// Room for the codes of `a` with aligned rows, and for scales if it has none yet.
size_t staging_bytes(const ScaledMatrix& a);

/// Quantizes floats to `e4m3:1x128`, or copies codes, into the workspace. Returns the operand to use instead of `a`.
ScaledMatrix stage_activations(const ScaledMatrix& a, void* workspace, const Lookahead& lookahead, const Queue& queue);

}  // namespace octad::cuda
