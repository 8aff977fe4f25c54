#include "cpu/task_groups.h"

#include <algorithm>
#include <bit>

#include "cpu/kernels/common.h"

namespace octad::cpu {

TaskGroups::TaskGroups(const Kernels& kernels, const GroupedWeights& w, const Plan& plan)
    : kernels_(kernels),
      layout_(w),
      plan_(plan),
      col_bytes_(kPanelRows * bits_of(w.coding) / 8),
      group_shift_(w.has_groups() ? std::countr_zero(static_cast<uint32_t>(w.group_cols)) : 31),
      group_cols_(std::min(w.group_cols, kFixedPointCols)) {
  if (w.has_zeros) return;
  for (auto& group : zeros_) std::ranges::fill(group, w.coding == Coding::kE2M1 ? kE2M1Zero : middle_of(w.coding));
}

void TaskGroups::start_task(const TaskPanels& panels) {
  panels_ = panels;
  for (int slot = 0; slot < kMaxTilePanels; ++slot) {
    codes_[slot] = layout_.codes(panels[slot]);
    kernels::prefetch<kernels::CacheLevel::kL1>(layout_.nan_rows() + panels[slot], 0);
  }
  lead_bytes_ = kLeastLeadBytes;
  load_groups(0);
}

// Kernels fetch a line for each line of codes that they read, and so nothing for heads. Instead their lead grows by a
// head's length along the panel. These lines also keep memory busy while scales are widened.
void TaskGroups::gain_lead(int end_group) {
  const int64_t first = ahead_of((int64_t{first_group_} << group_shift_) * col_bytes_);
  const int64_t lead_bytes =
      kLeastLeadBytes + layout_.head_bytes / kCacheLineBytes * end_group / layout_.groups * kCacheLineBytes;
  for (int64_t i = 0; i < lead_bytes - lead_bytes_; i += kCacheLineBytes) {
    for (const uint8_t* codes : codes_) kernels::prefetch<kernels::CacheLevel::kL1>(codes, first + i);
  }
  lead_bytes_ = lead_bytes;
}

void TaskGroups::load_groups(int first_group) {
  first_group_ = first_group;
  const int count = static_cast<int>(std::min<int64_t>(kLoadedGroups, layout_.groups - first_group));
  const int64_t first = int64_t{first_group} * kPanelRows;
  const int scale_bytes = layout_.w.scale_bytes();
  gain_lead(first_group + count);
  for (int slot = 0; slot < plan_.task_panels; ++slot) {
    const int64_t panel = panels_[slot];
    if (layout_.w.shares_scales) {
      const float* shared = static_cast<const float*>(layout_.scales(panel).data) + first_group;
      for (int group = 0; group < count; ++group)
        std::fill_n(scales_[group] + slot * kPanelRows, kPanelRows, shared[group]);
      continue;
    }
    const uint8_t* scales = static_cast<const uint8_t*>(layout_.scales(panel).data) + first * scale_bytes;
    const uint8_t* zeros = layout_.w.has_zeros ? layout_.zeros(panel) + first : nullptr;
    kernels_.widen_groups(scales, zeros, layout_.w.scale_dtype, count, scales_[0] + slot * kPanelRows,
                          zeros_[0] + slot * kPanelRows);
  }
}

void TaskGroups::apply_global_scales(float* sums, int tokens) const {
  for (int slot = 0; slot < panels_.count; ++slot, sums += kPanelRows) {
    // A copy, which the sums cannot alias.
    float scales[kPanelRows];
    std::copy_n(layout_.global_scales(panels_[slot]), kPanelRows, scales);
    for (int token = 0; token < tokens; ++token) {
      for (int row = 0; row < kPanelRows; ++row) sums[token * kSumsStride + row] *= scales[row];
    }
  }
}

}  // namespace octad::cpu
