#pragma once

#include "formats/operands.h"

namespace octad::cuda {

/// Whether each row is contiguous and starts at a multiple of `bytes`, so that vector accesses reach it.
OCTAD_INLINE bool has_aligned_rows(const Matrix& matrix, int bytes) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, bytes) &&
         (matrix.rows == 1 || matrix.row_stride * matrix.element_bytes() % bytes == 0);
}

/// TMA also wants rows that do not overlap, less than 2^40 bytes apart.
OCTAD_INLINE bool is_tma_addressable(const Matrix& matrix) {
  return has_aligned_rows(matrix, 16) && matrix.row_stride >= matrix.cols &&
         matrix.row_stride * matrix.element_bytes() < int64_t{1} << 40;
}

}  // namespace octad::cuda
