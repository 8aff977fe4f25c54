#include "cpu/task_groups.h"

#include <algorithm>
#include <bit>

#include "cpu/kernels/common.h"

namespace octad::cpu {
namespace {

void prefetch_ahead(const uint8_t* from, int64_t bytes, int64_t ahead) {
  for (int64_t i = 0; i < bytes; i += kCacheLineBytes) kernels::prefetch<kernels::CacheLevel::kL2>(from, ahead + i);
}

}  // namespace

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

void TaskGroups::start_task(int64_t first_panel, int panels) {
  first_panel_ = first_panel;
  panels_ = panels;
  // Past the last panel a tile repeats the first one. Those sums are never stored.
  for (int slot = 0; slot < kMaxTilePanels; ++slot)
    codes_[slot] = layout_.codes(first_panel + (slot < panels ? slot : 0));
  kernels::prefetch<kernels::CacheLevel::kL2>(layout_.nan_rows() + first_panel, 0);
  prefetch_ahead(reinterpret_cast<const uint8_t*>(layout_.global_scales() + first_panel * kPanelRows),
                 int64_t{panels} * kPanelRows * int64_t{sizeof(float)}, 0);
  load_groups(0);
}

void TaskGroups::load_groups(int first_group) {
  first_group_ = first_group;
  const int count = static_cast<int>(std::min<int64_t>(kLoadedGroups, layout_.groups - first_group));
  const int64_t first = int64_t{first_group} * kPanelRows;
  const int64_t size = int64_t{count} * kPanelRows;
  // The panel's next groups, or after its last ones the first that the next task has in this place.
  const bool is_last = first_group + count == layout_.groups;
  const int64_t ahead = is_last ? plan_.task_panels * layout_.groups * kPanelRows - first : size;
  const int64_t next_size = std::min<int64_t>(kLoadedGroups, layout_.groups) * kPanelRows;
  const int scale_bytes = layout_.w.scale_bytes();
  // Memory would stand idle while a panel's scales are widened, so it gets a start on what the kernel fetches next.
  constexpr int64_t kHeadStartBytes = 2 * int64_t{kCacheLineBytes};
  const int64_t codes_ahead = ahead_of((int64_t{first_group} << group_shift_) * col_bytes_);
  for (int slot = 0; slot < plan_.task_panels; ++slot) {
    const int64_t panel = first_panel_ + (slot < panels_ ? slot : 0);
    for (const uint8_t* codes : codes_) prefetch_ahead(codes, kHeadStartBytes, codes_ahead + slot * kHeadStartBytes);
    if (layout_.w.shares_scales) {
      const float* shared = static_cast<const float*>(layout_.scales(panel).data) + first_group;
      kernels::prefetch<kernels::CacheLevel::kL2>(shared, ahead / kPanelRows * scale_bytes);
      for (int group = 0; group < count; ++group)
        std::fill_n(scales_[group] + slot * kPanelRows, kPanelRows, shared[group]);
      continue;
    }
    const uint8_t* scales = static_cast<const uint8_t*>(layout_.scales(panel).data) + first * scale_bytes;
    const uint8_t* zeros = layout_.w.has_zeros ? layout_.zeros(panel) + first : nullptr;
    prefetch_ahead(scales, next_size * scale_bytes, ahead * scale_bytes);
    if (zeros != nullptr) prefetch_ahead(zeros, next_size, ahead);
    kernels_.widen_groups(scales, zeros, layout_.w.scale_dtype, count, scales_[0] + slot * kPanelRows,
                          zeros_[0] + slot * kPanelRows);
  }
}

void TaskGroups::apply_global_scales(float* sums, int tokens) const {
  const float* scales = layout_.global_scales() + first_panel_ * kPanelRows;
  for (int token = 0; token < tokens; ++token, sums += kSumsStride) {
    for (int row = 0; row < panels_ * kPanelRows; ++row) sums[row] *= scales[row];
  }
}

}  // namespace octad::cpu
