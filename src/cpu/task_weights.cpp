#include "cpu/task_weights.h"

#include <algorithm>
#include <iterator>

#include "cpu/kernels/common.h"
#include "cpu/panels.h"
#include "cpu/views.h"
#include "cpu/zip.h"

namespace octad::cpu {

void TaskWeights::start_task(int64_t first_panel, int panels) {
  first_panel_ = first_panel;
  panels_ = panels;
  first_col_ = 0;
  end_col_ = 0;
  end_block_ = 0;
  std::fill_n(nan_rows_, kMaxTilePanels, 0);
  const Matrix& codes = w_.values;
  if (w_.packing != Packing::kCpuPanels || codes.cols == 0) return;
  end_col_ = round_up(codes.cols, cpu_panels::kColMultiple);
  std::copy_n(packed_nan_rows(codes) + first_panel, panels, nan_rows_);
  for (int panel = 0; panel < panels; ++panel) codes_[panel] = packed_panel(codes, first_panel + panel, 0);
  repeat_first_panel();
}

// For the tile that reaches past the last one. Those sums are never stored.
void TaskWeights::repeat_first_panel() { std::fill(codes_ + panels_, std::end(codes_), codes_[0]); }

void TaskWeights::gather_codes(const Segment& segment) {
  const Matrix& codes = w_.values;
  first_col_ = segment.col;
  end_col_ = std::min(first_col_ + std::max(segment.depth, kBlockSize), round_up(codes.cols, cpu_panels::kColMultiple));
  const int64_t cols = end_col_ - first_col_;
  for (int panel = 0; panel < panels_; ++panel) {
    uint8_t* to = gathered_ + panel * cols * col_bytes_;
    const Matrix from = window(codes, (first_panel_ + panel) * kPanelRows, first_col_, kPanelRows, cols);
    nan_rows_[panel] |= gather_panel(&kernels_, from, to);
    codes_[panel] = to;
  }
  repeat_first_panel();
}

// As much of the next task's rows as the gathered columns are of its own. They come in the order they lie in: memory is
// slow to give a little of each of many rows.
int64_t TaskWeights::gathered_prefetch_offset(int panel) const {
  const Matrix& codes = w_.values;
  const int64_t done = (first_col_ * plan_.task_panels + panel * (end_col_ - first_col_)) * kPanelRows;
  const int64_t row = (first_panel_ + plan_.task_panels) * kPanelRows + done / codes.cols;
  if (codes.col_stride != 1 || row >= codes.rows) return 0;
  return reinterpret_cast<intptr_t>(address(codes, row, done % codes.cols)) - reinterpret_cast<intptr_t>(codes_[panel]);
}

void TaskWeights::find_scales() {
  const int64_t first_row = first_panel_ * kPanelRows;
  const int rows = plan_.task_panels * kPanelRows;
  const auto first_scale = [&](int row) { return w_.scale_at(std::min(first_row + row, w_.values.rows - 1), 0); };
  first_scales_[0] = first_scale(0);
  rows_share_scales_ = first_scales_[0] == first_scale(rows - 1);
  for (int row = 1; row < rows && !rows_share_scales_; ++row) first_scales_[row] = first_scale(row);
}

// One for each row, side by side already.
void TaskWeights::load_row_scales() {
  const int64_t rows = int64_t{plan_.task_panels} * kPanelRows;
  const Matrix own = transposed(window(w_.scales, first_panel_ * kPanelRows, 0, rows, 1));
  std::fill(std::copy_n(own.at<float>(0, 0), own.cols, scales_[0]), scales_[0] + rows, 0.0f);
  prefetch_rows(transposed(window(w_.scales, first_panel_ * kPanelRows + own.cols, 0, rows, 1)), 0, 1);
  first_block_ = 0;
  end_block_ = 1;
}

void TaskWeights::load_scales(int first_block) {
  if (w_.block_rows == 1 && w_.scales.cols == 1 && w_.scales.row_stride == 1) return load_row_scales();
  if (first_block == 0) find_scales();
  const int64_t stride = w_.scales.col_stride;
  const int64_t offset = first_block * stride;
  first_block_ = first_block;
  end_block_ = static_cast<int>(std::min<int64_t>(first_block + int64_t{kLoadedBlocks}, w_.scales.cols));
  const int blocks = end_block_ - first_block;
  if (rows_share_scales_) {
    for (int block = 0; block < blocks; ++block) {
      std::fill_n(scales_[block], plan_.task_panels * kPanelRows, float{first_scales_[0][offset + block * stride]});
    }
    return;
  }

  // Each row's next scales, or after its last ones the first that the next task has in this place.
  const int rows = plan_.task_panels * kPanelRows;
  const int64_t ahead = end_block_ < w_.scales.cols ? end_block_ * stride : rows / w_.block_rows * w_.scales.row_stride;
  for (int row = 0; row < rows; row += 4) {
    const float* const* from = first_scales_ + row;
    int block = 0;
    for (; stride == 1 && block + 4 <= blocks; block += 4) {
      const int64_t at = offset + block;
      zip_four<Quads>({from[0] + at, from[1] + at, from[2] + at, from[3] + at}, scales_[block] + row,
                      sizeof scales_[0]);
    }
    for (int i = 0; i < 4; ++i) {
      for (int rest = block; rest < blocks; ++rest) scales_[rest][row + i] = from[i][offset + rest * stride];
      kernels::prefetch<kernels::CacheLevel::kL2>(from[i], ahead * int64_t{sizeof(float)});
    }
  }
}

}  // namespace octad::cpu
