// The order of packed weights on a CPU: the same for every instruction set.
//
// Rows go in panels of 16, and a panel is one contiguous stream along K. It holds a group of columns at a time:
//
//     FP8    (row 0: k, k+1) (row 1: k, k+1) ... (row 15: k, k+1)         (row 0: k+2, k+3) ...
//     int8   (row 0: k .. k+3) (row 1: k .. k+3) ... (row 15: k .. k+3)   (row 0: k+4 .. k+7) ...
//
// Each row so has its own vector lane. FP8 codes are decoded in lanes of 16 bits, and integer dot products take four
// codes in each lane of 32. Rows are padded to a multiple of 16 and columns to a multiple of 4, with zeros.
//
// After the panels comes one bit per row, set if the row holds a NaN code. Such a code makes every output of its row
// NaN, so a product reads the bit once and does not examine the codes.
#pragma once

#include <cstdint>

#include "formats/portable.h"
#include "octad/tensor_view.h"

namespace octad::cpu_panels {

constexpr int kPanelRows = 16;
constexpr int kColMultiple = 4;

/// Bit `r` stands for row `r` of a panel.
using RowMask = uint16_t;

OCTAD_INLINE constexpr int group_cols(DType dtype) { return dtype == DType::kInt8 ? 4 : 2; }

/// Where byte `col` of row `row` lies in a panel.
OCTAD_INLINE int64_t offset_in_panel(DType dtype, int64_t row, int64_t col) {
  const int64_t in_group = col & (group_cols(dtype) - 1);
  return (col - in_group) * kPanelRows + row * group_cols(dtype) + in_group;
}

OCTAD_INLINE int64_t panel_bytes(int64_t cols) { return kPanelRows * round_up(cols, kColMultiple); }

/// Where the `RowMask` of the first panel's NaN rows lies. Those of the other panels follow.
OCTAD_INLINE int64_t nan_rows_offset(int64_t rows, int64_t cols) {
  return ceil_div(rows, kPanelRows) * panel_bytes(cols);
}

OCTAD_INLINE int64_t code_bytes(int64_t rows, int64_t cols) {
  return cols == 0 ? 0 : nan_rows_offset(rows, cols) + ceil_div(rows, kPanelRows) * int64_t{sizeof(RowMask)};
}

OCTAD_INLINE uint8_t load_code(const uint8_t* packed, DType dtype, int64_t cols, int64_t row, int64_t col) {
  return packed[row / kPanelRows * panel_bytes(cols) + offset_in_panel(dtype, row % kPanelRows, col)];
}

}  // namespace octad::cpu_panels
