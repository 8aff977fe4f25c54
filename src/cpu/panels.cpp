#include "cpu/panels.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/views.h"

namespace octad::cpu {
namespace {

using cpu_panels::offset_in_panel;

RowMask find_nan_rows(const uint8_t* panel, int64_t bytes) {
  // The usual answer comes from a loop that the compiler vectorizes.
  uint8_t largest = 0;
  for (int64_t i = 0; i < bytes; ++i) largest = std::max<uint8_t>(largest, panel[i] & kE4M3Nan);
  if (largest != kE4M3Nan) return 0;
  RowMask rows = 0;
  for (int64_t i = 0; i < bytes; ++i) {
    if ((panel[i] & kE4M3Nan) == kE4M3Nan) rows |= 1 << (i / 2 % kPanelRows);
  }
  return rows;
}

// For a transposed matrix, where a panel only has to zip two columns.
void zip_columns(const uint8_t* even, const uint8_t* odd, uint8_t* pairs) {
  static_assert(std::endian::native == std::endian::little);
  using Column = uint8_t __attribute__((vector_size(kPanelRows)));
  using Words = uint16_t __attribute__((vector_size(2 * kPanelRows)));
  Column low;
  Column high;
  memcpy(&low, even, sizeof low);
  memcpy(&high, odd, sizeof high);
  const Words words = __builtin_convertvector(low, Words) | __builtin_convertvector(high, Words) << 8;
  memcpy(pairs, &words, sizeof words);
}

// By value: a store of bytes may alias anything, and would make the compiler read the strides again.
void gather_columns(const Matrix codes, int64_t first_col, uint8_t* panel) {
  int64_t col = first_col;
  if (codes.rows == kPanelRows && codes.row_stride == 1) {
    for (; col + 2 <= codes.cols; col += 2) {
      zip_columns(codes.at<uint8_t>(0, col), codes.at<uint8_t>(0, col + 1), panel + col * kPanelRows);
    }
  }
  memset(panel + col * kPanelRows, 0, cpu_panels::panel_bytes(codes.cols) - col * kPanelRows);
  for (; col < codes.cols; ++col) {
    for (int64_t row = 0; row < codes.rows; ++row) panel[offset_in_panel(row, col)] = *codes.at<uint8_t>(row, col);
  }
}

}  // namespace

RowMask gather_panel_block(const Kernels* kernels, const Matrix& codes, uint8_t* panel) {
  int done = 0;
  if (kernels != nullptr && codes.rows == kPanelRows && codes.col_stride == 1) {
    done = static_cast<int>(codes.cols) / kInterleaveCols * kInterleaveCols;
    const bool has_nan = kernels->interleave(codes.at<uint8_t>(0, 0), codes.row_stride, done, panel);
    if (done == codes.cols && !has_nan) return 0;
  }
  gather_columns(codes, done, panel);
  return find_nan_rows(panel, cpu_panels::panel_bytes(codes.cols));
}

void scatter_panel_block(const uint8_t* panel, const Matrix& codes) {
  const int64_t cols = codes.cols;
  const int64_t col_stride = codes.col_stride;
  for (int64_t row = 0; row < codes.rows; ++row) {
    auto* to = codes.at<uint8_t>(row, 0);
    const int64_t pairs = col_stride == 1 ? cols / 2 : 0;
    for (int64_t pair = 0; pair < pairs; ++pair) memcpy(to + 2 * pair, panel + offset_in_panel(row, 2 * pair), 2);
    for (int64_t col = 2 * pairs; col < cols; ++col) to[col * col_stride] = panel[offset_in_panel(row, col)];
  }
}

}  // namespace octad::cpu
