// Pieces of matrices, and copies between them. Micro-kernels need contiguous rows; other strides go through a copy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/arena.h"
#include "formats/operands.h"

namespace octad::cpu {

template <class T>
T* take_array(Arena& arena, int64_t count) {
  return arena.take<T>(count * int64_t{sizeof(T)});
}

inline void* address(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<char*>(matrix.data) + (row * matrix.row_stride + col * matrix.col_stride) * matrix.element_bytes();
}

/// At most `rows` by `cols` elements from that corner on.
inline Matrix window(const Matrix& matrix, int64_t row, int64_t col, int64_t rows, int64_t cols) {
  Matrix part = matrix;
  part.data = address(matrix, row, col);
  part.rows = std::min(rows, matrix.rows - row);
  part.cols = std::min(cols, matrix.cols - col);
  return part;
}

inline Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.cols, matrix.rows, matrix.col_stride, matrix.row_stride};
}

/// Starts to fetch those of `count` contiguous rows that the matrix has. The processor foresees no short runs.
void prefetch_rows(const Matrix& matrix, int64_t first, int64_t count);

/// The matrix if its rows are contiguous, or else one of its shape and type that lies in `buffer`, not yet filled.
inline Matrix contiguous_stand_in(const Matrix& matrix, void* buffer) {
  return matrix.col_stride == 1 ? matrix : Matrix{buffer, matrix.dtype, matrix.rows, matrix.cols, matrix.cols};
}

/// Copies between matrices of one shape and type, unless they are the same one.
void copy(const Matrix& from, const Matrix& to);

/// The matrix if its rows are contiguous, or else a copy in `buffer`.
inline Matrix with_contiguous_rows(const Matrix& matrix, void* buffer) {
  const Matrix result = contiguous_stand_in(matrix, buffer);
  if (matrix.col_stride != 1) copy(matrix, result);
  return result;
}

}  // namespace octad::cpu
