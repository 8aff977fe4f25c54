// What the host hands to the tiled mma.sync kernel.
#pragma once

#include <cstdint>

#include "cuda/divisor.h"
#include "cuda/runtime.h"
#include "formats/operands.h"

namespace octad::cuda::sm80 {

/// Blocks are numbered down a band of tokens for each few weight rows, so that those in flight share their operands in
/// L2. The last band may be lower.
struct TileOrder {
  uint32_t last_band;
  Divisor tiles_per_band;
  Divisor height;
  Divisor last_height;
};

struct KernelParams {
  TileOrder order;
  /// Sums move to their totals at each multiple of this.
  Divisor run_terms;
  Divisor token_block_cols;
  Divisor weight_block_cols;
  /// Rows of `a`, and of unpacked weights, are contiguous, start at multiples of 16 bytes, and have zeros up to the
  /// next.
  Product product;
};

using Kernel = void (*)(KernelParams);

/// By its index in `kTiles`.
Kernel tiled_kernel(int instance);

/// Copies `from` into `to`, which is as wide or wider, and fills the rest of each row with zeros.
void launch_pad_rows(const Matrix& from, const Matrix& to, const Queue& queue);

}  // namespace octad::cuda::sm80
