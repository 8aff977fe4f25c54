#include "cpu/views.h"

#include <cstring>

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

}  // namespace

void copy(const Matrix& from, const Matrix& to) {
  if (from.data == to.data) return;
  switch (from.element_bytes()) {
    case 1: return copy_elements<uint8_t>(from, to);
    case 2: return copy_elements<uint16_t>(from, to);
    default: return copy_elements<uint32_t>(from, to);
  }
}

}  // namespace octad::cpu
