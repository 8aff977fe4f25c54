// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "formats/operands.h"

namespace octad::cuda {

/// Moves boxes of `box_rows` by `box_cols` elements, swizzled over the width of a box's row: 32, 64 or 128 bytes.
/// Reads beyond the matrix give zeros, and writes there are dropped. The matrix has aligned rows (alignment.h).
CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows, int box_cols);

}  // namespace octad::cuda
