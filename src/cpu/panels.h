// Moves codes between a caller's strides and panel order, one panel at a time.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "formats/operands.h"

namespace octad::cpu {

/// Writes at most `kPanelRows` rows of codes in panel order, with the padding, and returns the rows that hold
/// a NaN. `kernels` may be null, but not for 16-bit floats, whose NaNs need no list.
RowMask gather_panel(const Kernels* kernels, const Matrix& codes, uint8_t* panel);

void scatter_panel(const uint8_t* panel, const Matrix& codes);

/// The NaN rows of each panel of packed weights, which have at least one column.
inline RowMask* packed_nan_rows(const Matrix& packed) {
  void* masks = static_cast<uint8_t*>(packed.data) + cpu_panels::nan_rows_offset(packed.rows, packed.cols);
  return static_cast<RowMask*>(masks);
}

/// Where the columns from `col` on, a multiple of 4, lie in a panel of packed weights.
inline uint8_t* packed_panel(const Matrix& packed, int64_t panel, int64_t col) {
  return static_cast<uint8_t*>(packed.data) + panel * cpu_panels::panel_bytes(packed.cols) + col * kPanelRows;
}

}  // namespace octad::cpu
