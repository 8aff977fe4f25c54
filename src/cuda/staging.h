// Activations on their way through the workspace: codes with aligned rows, their scales, and counters for a product
// that quantizes some of them itself.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/quantize/kernels.h"
#include "formats/operands.h"

namespace octad::cuda {

size_t staging_bytes(const ScaledMatrix& a);

struct Staged {
  /// The operand to use instead of `a`.
  ScaledMatrix a;
  /// Cleared by the quantizer: one for each 128 rows, and one more.
  uint32_t* counters;
};

/// Quantizes the first `rows` of floats to `e4m3:1x128`, or copies the scales of codes, and the codes too if TMA cannot
/// address them.
Staged stage_activations(const ScaledMatrix& a, int64_t rows, void* workspace, const Queue& queue);

}  // namespace octad::cuda
