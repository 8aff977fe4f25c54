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
OCTAD_INLINE int swizzled_offset(int row, int col) { return row * kBlockSize + (col ^ (row % kRowMultiple * 16)); }

OCTAD_INLINE int64_t code_bytes(int64_t rows, int64_t cols) {
  return round_up(rows, kRowMultiple) * round_up(cols, kBlockSize);
}

/// The size of each tile in the panel that holds `row`.
OCTAD_INLINE int tile_bytes(int64_t rows, int64_t row) {
  const int64_t left = round_up(rows, kRowMultiple) - row / kPanelRows * kPanelRows;
  return static_cast<int>(left < kPanelRows ? left : kPanelRows) * kBlockSize;
}

OCTAD_INLINE int64_t offset(int64_t rows, int64_t cols, int64_t row, int64_t col) {
  return row / kPanelRows * kPanelRows * round_up(cols, kBlockSize) + col / kBlockSize * tile_bytes(rows, row) +
         swizzled_offset(static_cast<int>(row % kPanelRows), static_cast<int>(col % kBlockSize));
}

}  // namespace octad::gpu_tiles
