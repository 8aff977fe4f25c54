// The order of weight-only layers on a GPU: the one in which lanes hold the tall operand of mma.sync and of wgmma.
//
// A unit is 16 rows by 128 columns, with its own scales and zero points. Units lie in panels of 8 as the tiles of
// gpu_tiles.h do, so any multiple of 16 rows of a panel arrives with one plain copy. A unit holds:
//
//   codes    16 bytes from each of 32 lanes, two or four times: a lane's words in the order of K
//   scales   for each group, for each g below 8, those of rows g and g + 8; none if a group is a whole row. Rows that
//            share their scales have 16 bytes of each: g stays below 2
//   zeros    likewise, a byte each, if there are any
//
// In each step of 16 columns, lane 4g + t has four pairs: columns 2t and 2t + 1 of rows g and g + 8, then the same 8
// columns on. A pair's two codes lie at the same place in the two halves of a word, so one mask takes both.
//
// After the units come a float32 for each row, applied to the finished sums: its scale if that is the only one, else
// the global scale or 1. Then comes a byte for each row: its zero point, if that is the only one. For E4M3
// that byte says whether the row holds a NaN code, so that kernels need not look for one. Last comes another byte for
// each row: the float32 exponent of the largest finite scale in its units, by which kernels fit them into float16.
#pragma once

#include <cstdint>

#include "formats/gpu_tiles.h"
#include "formats/weight_only.h"

namespace octad::gpu_fragments {

constexpr int kUnitRows = 16;
static_assert(kUnitRows == kSharingRows);
constexpr int kStepCols = 16;
/// A word from each lane, four times.
constexpr int kSliceBytes = 32 * 16;

OCTAD_INLINE constexpr int code_bytes_per_unit(Coding coding) { return kUnitRows * kBlockSize * bits_of(coding) / 8; }

/// A code's place in its unit.
struct Place {
  int byte;
  int shift;
};

OCTAD_INLINE Place place_of(Coding coding, int row, int col) {
  const int lane = row % 8 * 4 + col % 8 / 2;
  const int pair = row / 8 + col % kStepCols / 8 * 2;
  const int bit = (col / kStepCols * 4 + pair) * bits_of(coding);
  const int word = bit / 16;
  return {word / 4 * kSliceBytes + lane * 16 + word % 4 * 4 + col % 2 * 2 + bit % 16 / 8, bit % 8};
}

/// The offsets in a buffer, in bytes.
struct Layout {
  int padded_rows;
  int k_blocks;
  /// In a unit; 0 if a group is a whole row.
  int groups;
  int16_t scale_bytes;
  /// The scales that a unit holds for a group.
  int16_t group_slots;
  int scales_offset;
  int zeros_offset;
  int unit_bytes;

  Layout() = default;
  OCTAD_INLINE explicit Layout(const GroupedWeights& w)
      : padded_rows(static_cast<int>(round_up(w.rows, kUnitRows))),
        k_blocks(static_cast<int>(ceil_div(w.cols, kBlockSize))),
        groups(kBlockSize / w.group_cols),
        scale_bytes(static_cast<int16_t>(w.scale_bytes())),
        group_slots(w.shares_scales ? 4 : kUnitRows),
        scales_offset(code_bytes_per_unit(w.coding)),
        zeros_offset(scales_offset + groups * group_slots * scale_bytes),
        unit_bytes(zeros_offset + (w.has_zeros ? groups * kUnitRows : 0)) {}

  /// Of the unit that holds `row`.
  [[nodiscard]] OCTAD_INLINE int64_t unit(int row, int k_block) const {
    return gpu_tiles::rows_before(padded_rows, k_blocks, row & -kUnitRows, k_block) * (unit_bytes / kUnitRows);
  }

  /// The index of a row's scale or zero point among those of its unit.
  static OCTAD_INLINE int slot(int row, int group, int group_slots) {
    return group * group_slots + (row % 8 * 2 & (group_slots - 2)) + row % kUnitRows / 8;
  }

  [[nodiscard]] OCTAD_INLINE int64_t row_scales() const {
    return int64_t{padded_rows} / kUnitRows * k_blocks * unit_bytes;
  }
  [[nodiscard]] OCTAD_INLINE int64_t row_zeros() const { return row_scales() + int64_t{padded_rows} * 4; }
  [[nodiscard]] OCTAD_INLINE int64_t row_exponents() const { return row_zeros() + padded_rows; }
  [[nodiscard]] OCTAD_INLINE int64_t bytes() const { return row_exponents() + padded_rows; }
};

}  // namespace octad::gpu_fragments
