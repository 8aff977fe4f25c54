// `TaskWeights` for a weight-only layer.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/plan.h"
#include "cpu/task_panels.h"
#include "formats/cpu_groups.h"

namespace octad::cpu {

/// Finds codes in their panels, and widens the scales and zero points of several groups at once.
class TaskGroups {
 public:
  TaskGroups(const Kernels& kernels, const GroupedWeights& w, const Plan& plan);

  void start_task(const TaskPanels& panels);

  /// Segments come in order of K.
  void move_to(const Segment& segment) {
    if (group_of(segment) >= first_group_ + kLoadedGroups) load_groups(group_of(segment));
  }

  void describe(const Segment& segment, int panel, Tile& tile) const {
    const int64_t offset = segment.col * col_bytes_;
    for (int slot = 0; slot < kMaxTilePanels; ++slot)
      tile.codes[slot] = codes_[(panel + slot) % kMaxTilePanels] + offset;
    tile.scales = scales_[group_of(segment) - first_group_] + panel * kPanelRows;
    tile.zeros = zeros_[group_of(segment) - first_group_] + panel * kPanelRows;
    tile.depth = segment.depth;
    tile.col_bytes = static_cast<int>(col_bytes_);
    tile.group_cols = group_cols_;
    tile.prefetch_offset_bytes = ahead_of(offset) - offset;
  }

  /// For work that follows a segment, and starts on what the next one would fetch.
  [[nodiscard]] int64_t prefetch_offset_after(const Segment& segment) const {
    return ahead_of((segment.col + segment.depth) * col_bytes_) - segment.col * col_bytes_;
  }

  [[nodiscard]] RowMask nan_rows(int panel) const { return layout_.nan_rows()[panels_[panel]]; }

  /// Multiplies the finished sums of that many tokens.
  void apply_global_scales(float* sums, int tokens) const;

 private:
  /// No segment has more, and none reaches across a multiple of this.
  static constexpr int kLoadedGroups = kFixedPointCols / kLeastGroupCols;
  static constexpr int64_t kLeastLeadBytes = 1024;

  [[nodiscard]] int group_of(const Segment& segment) const { return segment.col >> group_shift_; }
  // From a byte of codes: further along the panel, or after its end in the one that the next task has in this slot.
  [[nodiscard]] int64_t ahead_of(int64_t byte) const {
    const bool is_near_end = layout_.head_bytes + byte + lead_bytes_ >= layout_.panel_bytes;
    return byte + lead_bytes_ + (is_near_end ? (panels_.ahead - 1) * layout_.panel_bytes : 0);
  }

  void load_groups(int first_group);
  void gain_lead(int end_group);

  const Kernels& kernels_;
  const cpu_groups::Layout layout_;
  const Plan& plan_;
  int64_t col_bytes_;
  int group_shift_;
  int group_cols_;

  TaskPanels panels_;
  int first_group_ = 0;
  int64_t lead_bytes_ = 0;
  const uint8_t* codes_[kMaxTilePanels];

  alignas(kCacheLineBytes) float scales_[kLoadedGroups][kSumsStride];
  alignas(kCacheLineBytes) uint32_t zeros_[kLoadedGroups][kSumsStride];
};

}  // namespace octad::cpu
