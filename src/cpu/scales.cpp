#include "cpu/scales.h"

#include <cmath>

namespace octad::cpu {
namespace {

// In every layout, a row's scales lie at one step within each word's worth of columns, and at another between those.
class ScaleRow {
 public:
  ScaleRow(const ScaleGrid& grid, int64_t batch, int64_t row)
      : start_(grid.offset(batch, row, 0)),
        col_step_(grid.offset(batch, row, 1) - start_),
        word_step_(grid.offset(batch, row, ScaleGrid::kWordCols) - start_) {}

  int64_t operator[](uint64_t col) const {
    return start_ + static_cast<int64_t>(col / ScaleGrid::kWordCols) * word_step_ +
           static_cast<int64_t>(col % ScaleGrid::kWordCols) * col_step_;
  }

 private:
  int64_t start_;
  int64_t col_step_;
  int64_t word_step_;
};

}  // namespace

void load_scales(const ScaleGrid& grid, const Window& blocks, float* scales) {
  const Matrix elements{grid.data, grid.dtype};
  const auto* bytes = static_cast<const uint8_t*>(grid.data);
  for (int64_t row = blocks.row; row < blocks.row + blocks.rows; ++row, scales += blocks.cols) {
    if (!grid.has_row(row)) {
      std::fill_n(scales, blocks.cols, NAN);
      continue;
    }
    const ScaleRow offsets(grid, blocks.batch, row);
    for (int64_t i = 0; i < blocks.cols; ++i) {
      const int64_t at = offsets[blocks.col + i];
      scales[i] = elements.dtype == DType::kUInt8 ? e8m0_to_float(bytes[at]) : elements.load(0, at);
    }
  }
}

void store_scales(const ScaleGrid& grid, const Window& blocks, const float* scales) {
  const Matrix elements{grid.data, grid.dtype};
  auto* bytes = static_cast<uint8_t*>(grid.data);
  const int64_t first_col = blocks.col;
  for (int64_t row = blocks.row; row < blocks.row + blocks.rows; ++row, scales += blocks.cols) {
    // The grid itself stores those that padding may follow.
    const bool precedes_padding = grid.layout == ScaleLayout::kSwizzled && row + 1 == grid.rows;
    const int64_t plain = precedes_padding ? 0 : blocks.cols - 1;
    const ScaleRow offsets(grid, blocks.batch, row);
    if (elements.dtype == DType::kUInt8) {
      for (int64_t i = 0; i < plain; ++i) bytes[offsets[first_col + i]] = e8m0_of_power(scales[i]);
    } else {
      for (int64_t i = 0; i < plain; ++i) elements.store(0, offsets[first_col + i], scales[i]);
    }
    for (int64_t i = plain; i < blocks.cols; ++i) grid.store(blocks.batch, row, first_col + i, scales[i]);
  }
}

}  // namespace octad::cpu
