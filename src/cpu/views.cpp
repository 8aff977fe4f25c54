#include "cpu/views.h"

#include <cstring>
#include <utility>

#include "cpu/kernels/common.h"

namespace octad::cpu {
namespace {

// Few enough that the cache lines of a transposed side stay in one set of L1 until all their elements are used.
constexpr int64_t kStripCols = 8;

// By value: a store of bytes may alias anything, and would make the compiler read the strides again.
template <class T>
void copy_elements(const Matrix from, const Matrix to) {
  if (from.col_stride == 1 && to.col_stride == 1) {
    for (int64_t row = 0; row < from.rows; ++row) memcpy(to.at<T>(row, 0), from.at<T>(row, 0), from.cols * sizeof(T));
    return;
  }
  int64_t col = 0;
  for (; col + kStripCols <= from.cols; col += kStripCols) {
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t i = 0; i < kStripCols; ++i) memcpy(to.at<T>(row, col + i), from.at<T>(row, col + i), sizeof(T));
    }
  }
  for (; col < from.cols; ++col) {
    for (int64_t row = 0; row < from.rows; ++row) memcpy(to.at<T>(row, col), from.at<T>(row, col), sizeof(T));
  }
}

// Every processor has vectors of this size, so they need no instruction set's flags.
constexpr int kSquareRowBytes = 16;
constexpr int64_t kRowsAhead = 16;

template <size_t kFirst, class Row, size_t... kLanes>
OCTAD_INLINE Row interleave(Row a, Row b, std::index_sequence<kLanes...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLanes / 2 + kLanes % 2 * sizeof...(kLanes))...);
}

template <class T>
OCTAD_INLINE void transpose_square(const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  using Row [[gnu::vector_size(kSquareRowBytes)]] = T;
  constexpr int64_t kSide = kSquareRowBytes / sizeof(T);
  Row rows[kSide];
  OCTAD_UNROLL
  for (int64_t i = 0; i < kSide; ++i) memcpy(&rows[i], from + i * from_stride, sizeof(Row));
  // Each round moves one bit of an element's row number into its column number.
  OCTAD_UNROLL
  for (int64_t moved = 1; moved < kSide; moved *= 2) {
    Row mixed[kSide];
    OCTAD_UNROLL
    for (int64_t i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], std::make_index_sequence<kSide>{});
      mixed[2 * i + 1] = interleave<kSide / 2>(rows[i], rows[i + kSide / 2], std::make_index_sequence<kSide>{});
    }
    OCTAD_UNROLL
    for (int64_t i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  OCTAD_UNROLL
  for (int64_t i = 0; i < kSide; ++i) memcpy(to + i * to_stride, &rows[i], sizeof(Row));
}

// From contiguous columns to contiguous rows.
template <class T>
void transpose(const Matrix from, const Matrix to) {
  constexpr int64_t kSide = kSquareRowBytes / sizeof(T);
  const int64_t rows = from.rows / kSide * kSide;
  const int64_t cols = from.cols / kSide * kSide;
  // The side whose lines lie further apart is likelier to miss the cache, so each of its lines is finished at once.
  const bool goes_down = from.col_stride > to.row_stride;
  const Matrix far = goes_down ? transposed(from) : to;
  for (int64_t outer = 0; outer < (goes_down ? cols : rows); outer += kSide) {
    prefetch_rows(far, outer + kRowsAhead, kSide);
    for (int64_t inner = 0; inner < (goes_down ? rows : cols); inner += kSide) {
      const int64_t row = goes_down ? inner : outer;
      const int64_t col = goes_down ? outer : inner;
      transpose_square(from.at<T>(row, col), from.col_stride, to.at<T>(row, col), to.row_stride);
    }
  }
  copy_elements<T>(window(from, 0, cols, rows, from.cols), window(to, 0, cols, rows, to.cols));
  copy_elements<T>(window(from, rows, 0, from.rows, from.cols), window(to, rows, 0, to.rows, to.cols));
}

template <class T>
void copy_as(const Matrix& from, const Matrix& to) {
  if (to.col_stride != 1 && to.row_stride == 1) return copy_as<T>(transposed(from), transposed(to));
  if (from.col_stride != 1 && from.row_stride == 1 && to.col_stride == 1) return transpose<T>(from, to);
  copy_elements<T>(from, to);
}

}  // namespace

void prefetch_rows(const Matrix& matrix, int64_t first, int64_t count) {
  const int64_t bytes = matrix.cols * matrix.element_bytes();
  for (int64_t row = first; row < std::min(first + count, matrix.rows); ++row) {
    const void* start = address(matrix, row, 0);
    for (int64_t i = 0; i < bytes; i += kCacheLineBytes) kernels::prefetch<kernels::CacheLevel::kL2>(start, i);
    kernels::prefetch<kernels::CacheLevel::kL2>(start, bytes - 1);
  }
}

void copy(const Matrix& from, const Matrix& to) {
  if (from.data == to.data) return;
  switch (from.element_bytes()) {
    case 1: return copy_as<uint8_t>(from, to);
    case 2: return copy_as<uint16_t>(from, to);
    default: return copy_as<uint32_t>(from, to);
  }
}

}  // namespace octad::cpu
