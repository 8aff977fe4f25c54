// The weights of one task of a product as its kernels read them, for segment after segment.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/plan.h"
#include "cpu/task_panels.h"
#include "formats/operands.h"

namespace octad::cpu {

/// Finds codes in their panels, or gathers them into that order, and puts the rows' scales side by side. It does both
/// for several narrow segments at once, so that each cache line is visited once.
class TaskWeights {
 public:
  TaskWeights(const Kernels& kernels, const ScaledMatrix& w, const Plan& plan)
      : kernels_(kernels), w_(w), plan_(plan), col_bytes_(int64_t{kPanelRows} * w.values.element_bytes()) {}

  void start_task(const TaskPanels& panels);

  /// Segments come in order of K.
  void move_to(const Segment& segment) {
    if (segment.col + segment.depth > end_col_) gather_codes(segment);
    if (segment.w_block >= end_block_) load_scales(segment.w_block);
  }

  /// Fills in what concerns the weights, for the task's panels from `panel` on.
  void describe(const Segment& segment, int panel, Tile& tile) const {
    for (int slot = 0; slot < kMaxTilePanels; ++slot) {
      tile.codes[slot] = codes_[(panel + slot) % kMaxTilePanels] + (segment.col - first_col_) * col_bytes_;
    }
    tile.scales = scales_[segment.w_block - first_block_] + panel * kPanelRows;
    tile.depth = segment.depth;
    tile.col_bytes = static_cast<int>(col_bytes_);
    tile.prefetch_offset_bytes =
        w_.packing == Packing::kCpuPanels ? packed_prefetch_offset(segment) : gathered_prefetch_offset(panel);
  }

  /// The rows that hold a NaN: of unpacked weights, only in the segments so far.
  [[nodiscard]] RowMask nan_rows(int panel) const { return nan_rows_[panel]; }

 private:
  static constexpr int kLoadedBlocks = kCacheLineBytes / sizeof(float);

  // As far along the panel as a segment is deep, or near its end into the panel that the next task has in this place.
  [[nodiscard]] int64_t packed_prefetch_offset(const Segment& segment) const {
    const int64_t ahead = std::max(segment.depth, kBlockSize);
    return (segment.col + ahead < end_col_ ? ahead : panels_.ahead * end_col_ - segment.col) * kPanelRows;
  }

  void gather_codes(const Segment& segment);
  [[nodiscard]] int64_t gathered_prefetch_offset(int panel) const;
  void load_scales(int first_block);
  void load_panel_scales(int slot);
  void zip_panel_scales(int slot);

  const Kernels& kernels_;
  const ScaledMatrix& w_;
  const Plan& plan_;
  // In a panel.
  int64_t col_bytes_;

  TaskPanels panels_;
  RowMask nan_rows_[kMaxTilePanels];

  // The columns at hand, and where each panel has them.
  int64_t first_col_ = 0;
  int64_t end_col_ = 0;
  const uint8_t* codes_[kMaxTilePanels];

  int first_block_ = 0;
  int end_block_ = 0;

  alignas(kCacheLineBytes) float scales_[kLoadedBlocks][kSumsStride];
  alignas(kCacheLineBytes) uint8_t gathered_[kMaxTilePanels * kPanelRows * kChunkWords * sizeof(Word)];
};

}  // namespace octad::cpu
