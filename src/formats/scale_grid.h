// Where each block's scale lies in each `ScaleLayout`, and how it is stored.
#pragma once

#include <cstdint>

#include "formats/matrix.h"

namespace octad {

/// The rows of a matrix that belong to each expert: `counts[e]` from `offsets[e]` on, or without counts all up to
/// `offsets[e + 1]`. Offsets ascend; wrong ones give wrong results, but reach no row outside the matrix.
struct ExpertRows {
  Integers offsets;
  Integers counts;
  int experts = 0;

  struct Range {
    int64_t first;
    int64_t count;
  };

  /// The rows of the expert that has `row`, or none.
  [[nodiscard]] OCTAD_INLINE Range around(int64_t row, int64_t rows) const {
    int low = 0;
    for (int high = experts; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    const int64_t first = offsets.clamped(low, rows);
    const int64_t count =
        counts.data != nullptr ? counts.clamped(low, rows - first) : offsets.clamped(low + 1, rows) - first;
    return {first, row >= first && row - first < count ? count : 0};
  }
};

/// `rows` by `cols` scales for each matrix of a stack.
struct ScaleGrid {
  /// A swizzled tile has this many rows, and it and a packed word this many columns.
  static constexpr int kTileRows = 128;
  static constexpr int kWordCols = 4;
  static constexpr int kTileBytes = kTileRows * kWordCols;
  /// E8M0's 1, which pads swizzled tiles. Packed words are padded with 0.
  static constexpr uint8_t kTilePadding = 127;

  void* data = nullptr;
  /// A float type, or `kUInt8` for E8M0 bytes, packed ones too.
  DType dtype = DType::kFloat32;
  ScaleLayout layout = ScaleLayout::kStrided;
  int64_t rows = 0;
  int64_t cols = 0;
  /// In elements of `dtype`. Packed, `col_stride` leads from word to word. A stride of 0 repeats a scale.
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  int64_t batch_stride = 0;
  /// For `kPerExpert`.
  ExpertRows experts{};

  static OCTAD_INLINE ScaleGrid of(const Matrix& scales) {
    return {scales.data, scales.dtype,      ScaleLayout::kStrided, scales.rows,
            scales.cols, scales.row_stride, scales.col_stride};
  }

  /// False for a row of no expert, which has no scales, and whose codes are left alone.
  [[nodiscard]] OCTAD_INLINE bool has_row(int64_t row) const {
    return layout != ScaleLayout::kPerExpert || experts.around(row, rows).count != 0;
  }

  /// For a row that it has.
  [[nodiscard]] OCTAD_INLINE int64_t offset(int64_t batch, int64_t row, int64_t col) const {
    const int64_t start = batch * batch_stride;
    if (layout == ScaleLayout::kStrided) return start + row * row_stride + col * col_stride;
    if (layout == ScaleLayout::kPacked) return start + row * row_stride + (col >> 2) * col_stride + (col & 3);
    if (layout == ScaleLayout::kSwizzled) {
      return start + ((row >> 7) * ceil_div(cols, kWordCols) + (col >> 2)) * kTileBytes + (row & 31) * 16 +
             (row >> 5 & 3) * kWordCols + (col & 3);
    }
    const ExpertRows::Range range = experts.around(row, rows);
    return range.first * cols + col * range.count + (row - range.first);
  }

  [[nodiscard]] OCTAD_INLINE float load(int64_t batch, int64_t row, int64_t col) const {
    const int64_t at = offset(batch, row, col);
    return dtype == DType::kUInt8 ? e8m0_to_float(static_cast<const uint8_t*>(data)[at]) : elements().load(0, at);
  }

  /// Stores a scale that its type holds exactly, and the padding that follows it along either dimension.
  OCTAD_INLINE void store(int64_t batch, int64_t row, int64_t col, float scale) const {
    if (dtype != DType::kUInt8) return elements().store(0, offset(batch, row, col), scale);
    auto* bytes = static_cast<uint8_t*>(data);
    bytes[offset(batch, row, col)] = e8m0_of_power(scale);
    if (layout != ScaleLayout::kPacked && layout != ScaleLayout::kSwizzled) return;
    const bool is_tiled = layout == ScaleLayout::kSwizzled;
    const int64_t end_row = is_tiled && row + 1 == rows ? round_up(rows, kTileRows) : row + 1;
    const int64_t end_col = col + 1 == cols ? round_up(cols, kWordCols) : col + 1;
    for (int64_t r = row; r < end_row; ++r) {
      for (int64_t c = r == row ? col + 1 : col; c < end_col; ++c) {
        bytes[offset(batch, r, c)] = is_tiled ? kTilePadding : 0;
      }
    }
  }

 private:
  [[nodiscard]] OCTAD_INLINE Matrix elements() const { return {data, dtype}; }
};

}  // namespace octad
