#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/divisor.h"

namespace octad::cuda {

constexpr int kWarpLanes = 32;

/// Deals the cells of a stack of grids to blocks of threads, a rectangle to each. A cell is the work of a thread or of
/// a team. The rectangles at the edges reach beyond the grid.
class Tiling {
 public:
  /// In a block whose cells take a warp or less.
  static constexpr int64_t kMostWarps = 8;

  struct Cell {
    uint32_t batch;
    uint32_t row;
    uint32_t col;
  };

  Tiling() = default;

  /// `cell_threads` is a power of two up to a warp, or a number of warps, which then make a block.
  ///
  /// A warp takes neighbours in a row, and the warps of a block take neighbouring rows. So a block also writes whole
  /// sectors of a column-major matrix.
  Tiling(int64_t batches, int64_t rows, int64_t cols, int cell_threads = 1) {
    const int cells_per_warp = std::max(kWarpLanes / cell_threads, 1);
    across_shift_ = std::bit_width(static_cast<uint32_t>(std::min<int64_t>(cols, cells_per_warp) - 1));
    const int rows_per_warp = cells_per_warp >> across_shift_;
    const int64_t warps = cell_threads > kWarpLanes ? 1 : std::min(ceil_div(rows, rows_per_warp), kMostWarps);
    rows_ = static_cast<uint32_t>(warps * rows_per_warp);
    across_ = Divisor(static_cast<uint32_t>(ceil_div(cols, 1 << across_shift_)));
    down_ = Divisor(static_cast<uint32_t>(ceil_div(rows, rows_)));
    threads_ = static_cast<int>(rows_ << across_shift_) * cell_threads;
    blocks_ = batches * down_.value() * across_.value();
  }

  [[nodiscard]] OCTAD_INLINE int64_t blocks() const { return blocks_; }
  [[nodiscard]] int threads() const { return threads_; }

  /// Spares `cell` a division, where there is one grid only.
  OCTAD_INLINE void keep_to_first_batch() { has_batches_ = false; }

  /// The cell with that index among those of a block.
  [[nodiscard]] OCTAD_INLINE Cell cell(uint32_t block, uint32_t index) const {
    const auto [band, across] = across_.divide(block);
    const auto [batch, down] = has_batches_ ? down_.divide(band) : Divisor::Result{0, band};
    const uint32_t row = index >> across_shift_;
    return {batch, down * rows_ + row, ((across - row) << across_shift_) + index};
  }

 private:
  uint32_t across_shift_ = 0;
  uint32_t rows_ = 1;
  Divisor across_;
  Divisor down_;
  int64_t blocks_ = 0;
  int threads_ = 0;
  bool has_batches_ = true;
};

}  // namespace octad::cuda
