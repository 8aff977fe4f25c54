#include "cpu/scales.h"

#include <cmath>

namespace octad::cpu {
namespace {

// Calls `visit(i, offset)` for `count` scales of a row. In every layout, they lie at one step within each word's worth
// of columns, and at another between those.
template <class Visit>
void for_each_offset(const ScaleGrid& grid, const Window& blocks, int64_t row, int64_t count, const Visit visit) {
  constexpr int64_t kWordCols = ScaleGrid::kWordCols;
  static_assert(kWordCols == 1 << 2);
  if (count == 0) return;
  const int64_t start = grid.offset(blocks.batch, row, 0);
  const int64_t col_step = grid.offset(blocks.batch, row, 1) - start;
  const int64_t word_step = grid.offset(blocks.batch, row, kWordCols) - start;
  const int64_t first = blocks.col;
  if (col_step == 1 && word_step == kWordCols) {
    for (int64_t i = 0; i < count; ++i) visit(i, start + first + i);  // The compiler vectorizes this one.
  } else {
    for (int64_t i = 0; i < count; ++i) visit(i, start + ((first + i) >> 2) * word_step + ((first + i) & 3) * col_step);
  }
}

}  // namespace

void load_scales(const ScaleGrid& grid, const Window& blocks, float* scales) {
  const Matrix elements{grid.data, grid.dtype};
  for (int64_t row = blocks.row; row < blocks.row + blocks.rows; ++row, scales += blocks.cols) {
    const auto load = [&](const auto& visit) { for_each_offset(grid, blocks, row, blocks.cols, visit); };
    if (!grid.has_row(row)) {
      std::fill_n(scales, blocks.cols, NAN);
    } else if (grid.dtype == DType::kFloat32) {
      load([=](int64_t i, int64_t at) { scales[i] = static_cast<const float*>(elements.data)[at]; });
    } else if (grid.dtype == DType::kUInt8) {
      load([=](int64_t i, int64_t at) { scales[i] = e8m0_to_float(static_cast<const uint8_t*>(elements.data)[at]); });
    } else {
      load([=](int64_t i, int64_t at) { scales[i] = elements.load(0, at); });
    }
  }
}

void store_scales(const ScaleGrid& grid, const Window& blocks, const float* scales) {
  const Matrix elements{grid.data, grid.dtype};
  for (int64_t row = blocks.row; row < blocks.row + blocks.rows; ++row, scales += blocks.cols) {
    // The grid itself stores those that padding may follow.
    const bool precedes_padding = grid.layout == ScaleLayout::kSwizzled && row + 1 == grid.rows;
    const int64_t plain = precedes_padding ? 0 : blocks.cols - 1;
    const auto store = [&](const auto& visit) { for_each_offset(grid, blocks, row, plain, visit); };
    if (grid.dtype == DType::kFloat32) {
      store([=](int64_t i, int64_t at) { static_cast<float*>(elements.data)[at] = scales[i]; });
    } else if (grid.dtype == DType::kUInt8) {
      store([=](int64_t i, int64_t at) { static_cast<uint8_t*>(elements.data)[at] = e8m0_of_power(scales[i]); });
    } else {
      store([=](int64_t i, int64_t at) { elements.store(0, at, scales[i]); });
    }
    for (int64_t i = plain; i < blocks.cols; ++i) grid.store(blocks.batch, row, blocks.col + i, scales[i]);
  }
}

}  // namespace octad::cpu
