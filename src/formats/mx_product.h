// The operands of a product of MXFP8 weights that lie as their owner keeps them.
#pragma once

#include <cstdint>

#include "formats/scale_grid.h"

namespace octad {

/// The columns that share an E8M0 scale.
constexpr int kMxBlockCols = 32;

/// E4M3 codes with E8M0 scales in any layout, or bfloat16 without scales.
struct MxMatrix {
  Matrix values;
  /// For each `scales.rows` rows, one matrix of the stack.
  ScaleGrid scales{};
};

/// `out[M, N] = a[M, K] @ w[N, K].T + bias`, with M, N and K above 0. `w` holds codes.
struct MxProduct {
  MxMatrix a;
  MxMatrix w;
  /// `[1, N]`; `[0, 0]` when there is none.
  Matrix bias;
  Matrix out;
};

}  // namespace octad
