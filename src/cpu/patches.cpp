#include "cpu/patches.h"

namespace octad::cpu {
namespace {

// A patch of tall blocks fits in L2, and is still wide enough for the processor to see streams.
constexpr int64_t kLeastPatchCols = 512;

}  // namespace

Patches::Cut::Cut(int64_t whole, int64_t block, int64_t wanted, int64_t most_blocks, bool keeps_blocks_whole)
    : extent(whole) {
  block = std::clamp<int64_t>(whole, 1, block);
  segment = block * std::clamp<int64_t>(wanted / block, 1, most_blocks);
  length = keeps_blocks_whole ? segment : std::min(segment, wanted);
  parts = ceil_div(segment, length);
  count = whole / segment * parts + ceil_div(whole % segment, length);
}

int64_t Patches::Cut::start(int64_t index) const {
  return std::min(parts == 1 ? index * segment : index / parts * segment + index % parts * length, extent);
}

Patches::Patches(const Patching& patching) : patching_(patching) {
  if (patching.rows == 0 || patching.cols == 0) return;
  int64_t rows = patching.rows;
  live_rows_ = patching.batches * rows;
  if (patching.live_in != nullptr && patching.live_in->row_counts.data != nullptr) {
    rows = live_rows_ = 0;
    for (int64_t batch = 0; batch < patching.batches; ++batch) {
      rows = std::max(rows, live_rows(batch));
      live_rows_ += live_rows(batch);
    }
  }
  const bool whole = patching.keeps_blocks_whole;
  const int64_t least_rows = whole ? std::clamp<int64_t>(rows, 1, patching.block_rows) : 1;
  const int64_t wanted_cols = patching.is_staged ? kStagedCols : std::max(kPatchElements / least_rows, kLeastPatchCols);
  across_ = Cut(patching.cols, patching.block_cols, wanted_cols, kMaxPatchBlocks, whole);

  const int64_t cols = std::min(across_.length, patching.cols);
  const int64_t wanted_rows =
      patching.is_staged ? kMaxPatchRows : std::clamp<int64_t>(kPatchElements / cols, 1, kMaxPatchRows);
  down_ = Cut(rows, patching.block_rows, wanted_rows, kMaxPatchBlocks / ceil_div(cols, patching.block_cols), whole);
}

Window Patches::blocks_of(const Window& patch) const {
  return {patch.batch, patch.row / patching_.block_rows, patch.col / patching_.block_cols,
          ceil_div(patch.rows, patching_.block_rows), ceil_div(patch.cols, patching_.block_cols)};
}

int64_t Patches::live_rows(int64_t batch) const {
  const Quantization* q = patching_.live_in;
  if (q == nullptr || q->row_counts.data == nullptr) return patching_.rows;
  return ceil_div(q->live_rows(batch), patching_.rows_per_row);
}

bool Patches::advance(Cursor& cursor) const {
  if (cursor.next_index == cursor.end_index) {
    if (!advance_rows(cursor)) return false;
    cursor.next_index = cursor.first_index;
  }
  cursor.patch.col = across_.start(cursor.next_index);
  cursor.patch.cols = across_.start(++cursor.next_index) - cursor.patch.col;
  return true;
}

bool Patches::advance_rows(Cursor& cursor) const {
  Window& patch = cursor.patch;
  const ScaleGrid* grid = patching_.live_in == nullptr ? nullptr : &patching_.live_in->out.scales;
  const bool has_gaps = grid != nullptr && grid->layout == ScaleLayout::kPerExpert;
  patch.row += patch.rows;
  while (true) {
    while (has_gaps && patch.row < cursor.end_row && !grid->has_row(patch.row)) ++patch.row;
    if (patch.row < cursor.end_row) break;
    if (cursor.next_task >= cursor.end_task) return false;
    const int64_t strip = cursor.next_task / tasks_across();
    cursor.first_index = cursor.next_task++ % tasks_across();
    cursor.end_index = patching_.keeps_rows_whole ? across_.count : cursor.first_index + 1;
    patch.batch = strip / down_.count;
    patch.row = down_.start(strip % down_.count);
    cursor.end_row = std::min(down_.start(strip % down_.count + 1), live_rows(patch.batch));
    // The rest of this matrix is dead too.
    if (patch.row >= cursor.end_row) cursor.next_task = (patch.batch + 1) * down_.count * tasks_across();
  }
  patch.rows = has_gaps ? 1 : cursor.end_row - patch.row;
  while (patch.row + patch.rows < cursor.end_row && has_gaps && grid->has_row(patch.row + patch.rows)) ++patch.rows;
  return true;
}

}  // namespace octad::cpu
