// Descriptors for the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "formats/operands.h"

namespace octad::cuda {

/// Moves boxes of `box_rows` by `box_cols` elements, swizzled over the width of a box's row: 32, 64 or 128 bytes.
/// Reads beyond the matrix give zeros, and writes there are dropped. The matrix has aligned rows (alignment.h).
CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows, int box_cols);

/// Loads a matrix in boxes of `box_rows` by 128 bytes. TMA takes twice as long to make up a row beyond the matrix as
/// to fetch one, so the last rows have a lower box of their own.
struct CodeMaps {
  CUtensorMap whole;
  /// Only if there is such a remainder.
  CUtensorMap last;
};

void make_code_maps(CodeMaps& maps, const Matrix& codes, int box_rows);

}  // namespace octad::cuda
