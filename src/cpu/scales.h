// Between a window of a grid of scales, in any layout and type, and float32 in row-major order.
#pragma once

#include "cpu/patches.h"
#include "cpu/row_kernels.h"

namespace octad::cpu {

/// Room for a patch's blocks, and for the micro-kernels to read past them.
constexpr int kPatchEntries = kMaxPatchBlocks + kSpareEntries;

/// Rows that the grid does not have are NaN.
void load_scales(const ScaleGrid& grid, const Window& blocks, float* scales);

/// Into rows that the grid has, with the padding that follows them.
void store_scales(const ScaleGrid& grid, const Window& blocks, const float* scales);

}  // namespace octad::cpu
