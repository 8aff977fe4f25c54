#include "cpu/task_weights.h"

#include <algorithm>
#include <iterator>

#include "cpu/kernels/common.h"
#include "cpu/panels.h"
#include "cpu/views.h"
#include "cpu/zip.h"

namespace octad::cpu {

void TaskWeights::start_task(const TaskPanels& panels) {
  panels_ = panels;
  first_col_ = 0;
  end_col_ = 0;
  end_block_ = 0;
  std::fill_n(nan_rows_, kMaxTilePanels, 0);
  const Matrix& codes = w_.values;
  if (w_.packing != Packing::kCpuPanels || codes.cols == 0) return;
  end_col_ = round_up(codes.cols, cpu_panels::kColMultiple);
  for (int slot = 0; slot < kMaxTilePanels; ++slot) {
    nan_rows_[slot] = packed_nan_rows(codes)[panels[slot]];
    codes_[slot] = packed_panel(codes, panels[slot], 0);
  }
}

void TaskWeights::gather_codes(const Segment& segment) {
  const Matrix& codes = w_.values;
  first_col_ = segment.col;
  end_col_ = std::min(first_col_ + std::max(segment.depth, kBlockSize), round_up(codes.cols, cpu_panels::kColMultiple));
  const int64_t cols = end_col_ - first_col_;
  for (int panel = 0; panel < panels_.count; ++panel) {
    uint8_t* to = gathered_ + panel * cols * col_bytes_;
    const Matrix from = window(codes, panels_[panel] * kPanelRows, first_col_, kPanelRows, cols);
    nan_rows_[panel] |= gather_panel(&kernels_, from, to);
    codes_[panel] = to;
  }
  std::fill(codes_ + panels_.count, std::end(codes_), codes_[0]);
}

// As much of the next task's rows as the gathered columns are of its own. They come in the order they lie in: memory is
// slow to give a little of each of many rows.
int64_t TaskWeights::gathered_prefetch_offset(int panel) const {
  const Matrix& codes = w_.values;
  const int64_t done = (first_col_ * plan_.task_panels + panel * (end_col_ - first_col_)) * kPanelRows;
  const int64_t row = (panels_.first + panels_.ahead) * kPanelRows + done / codes.cols;
  if (codes.col_stride != 1 || row >= codes.rows) return 0;
  return reinterpret_cast<intptr_t>(address(codes, row, done % codes.cols)) - reinterpret_cast<intptr_t>(codes_[panel]);
}

void TaskWeights::load_scales(int first_block) {
  first_block_ = first_block;
  end_block_ = static_cast<int>(std::min<int64_t>(first_block + int64_t{kLoadedBlocks}, w_.scales.cols));
  for (int slot = 0; slot < plan_.task_panels; ++slot) load_panel_scales(slot);
}

void TaskWeights::load_panel_scales(int slot) {
  const int64_t first_row = panels_[slot] * kPanelRows;
  const int64_t rows = std::min<int64_t>(kPanelRows, w_.values.rows - first_row);
  const float* first = w_.scale_at(first_row, first_block_);
  if (first == w_.scale_at(first_row + rows - 1, first_block_)) {
    for (int block = 0; block < end_block_ - first_block_; ++block) {
      std::fill_n(scales_[block] + slot * kPanelRows, kPanelRows, float{first[block * w_.scales.col_stride]});
    }
  } else if (rows == kPanelRows && w_.block_rows == 1 && w_.scales.cols == 1 && w_.scales.row_stride == 1) {
    std::copy_n(first, kPanelRows, scales_[0] + slot * kPanelRows);
    kernels::prefetch<kernels::CacheLevel::kL2>(first, panels_.ahead * kPanelRows * int64_t{sizeof(float)});
  } else {
    zip_panel_scales(slot);
  }
}

void TaskWeights::zip_panel_scales(int slot) {
  const int64_t stride = w_.scales.col_stride;
  const int blocks = end_block_ - first_block_;
  // Each row's next scales, or after its last ones the first that the next task has in this place.
  const int64_t ahead = end_block_ < w_.scales.cols
                            ? blocks * stride
                            : panels_.ahead * kPanelRows / w_.block_rows * w_.scales.row_stride - first_block_ * stride;
  for (int row = 0; row < kPanelRows; row += 4) {
    const float* from[4];
    for (int i = 0; i < 4; ++i) {
      from[i] = w_.scale_at(std::min(panels_[slot] * kPanelRows + row + i, w_.values.rows - 1), first_block_);
    }
    const int place = slot * kPanelRows + row;
    int block = 0;
    for (; stride == 1 && block + 4 <= blocks; block += 4) {
      zip_four<Quads>({from[0] + block, from[1] + block, from[2] + block, from[3] + block}, scales_[block] + place,
                      sizeof scales_[0]);
    }
    for (int i = 0; i < 4; ++i) {
      for (int rest = block; rest < blocks; ++rest) scales_[rest][place + i] = from[i][rest * stride];
      kernels::prefetch<kernels::CacheLevel::kL2>(from[i], ahead * int64_t{sizeof(float)});
    }
  }
}

}  // namespace octad::cpu
