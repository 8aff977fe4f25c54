// The order of packed weights on a GPU.
//
// Rows go in panels of 128; the last panel is shorter, padded to a multiple of 8 rows. A panel is a run of tiles, one
// per 128 columns, so a block of threads that walks along K reads one contiguous stream. A tile is the image that
// wgmma reads from shared memory: 128 bytes a row, with the 16-byte pieces of row r exchanged by r mod 8. Any multiple
// of 8 of its rows therefore arrives with one plain bulk copy. Padding is zero.
#pragma once

#include <cstdint>

#include "formats/block_scale.h"
#include "formats/portable.h"

namespace octad::gpu_tiles {

constexpr int kPanelRows = 128;
constexpr int kRowMultiple = 8;

/// Where byte `col` of row `row` lies in a tile.
OCTAD_INLINE int swizzled_offset(int row, int col) {
  return row * kBlockSize + (col ^ ((row & (kRowMultiple - 1)) * 16));
}

OCTAD_INLINE int64_t code_bytes(int64_t rows, int64_t cols) {
  return round_up(rows, kRowMultiple) * round_up(cols, kBlockSize);
}

/// The height of the panel that holds `row`.
OCTAD_INLINE int panel_rows(int padded_rows, int row) {
  const int left = padded_rows - (row & -kPanelRows);
  return left < kPanelRows ? left : kPanelRows;
}

/// How many rows of tiles lie before `row` of the tile of its block `k_block`, of `k_blocks`.
OCTAD_INLINE int64_t rows_before(int padded_rows, int k_blocks, int row, int k_block) {
  const int panel = row & -kPanelRows;
  return int64_t{panel} * k_blocks + int64_t{k_block} * panel_rows(padded_rows, row) + (row - panel);
}

/// Where that row starts.
OCTAD_INLINE int64_t row_offset(int padded_rows, int k_blocks, int row, int k_block) {
  return rows_before(padded_rows, k_blocks, row, k_block) * kBlockSize;
}

OCTAD_INLINE int64_t offset(int64_t rows, int64_t cols, int64_t row, int64_t col) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return row_offset(narrow(round_up(rows, kRowMultiple)), narrow(ceil_div(cols, kBlockSize)),
                    narrow(row & -kRowMultiple), narrow(col / kBlockSize)) +
         swizzled_offset(narrow(row % kRowMultiple), narrow(col % kBlockSize));
}

}  // namespace octad::gpu_tiles
