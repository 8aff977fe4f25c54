// Which tiles of a grouped product a block computes.
#pragma once

#include "cuda/sm80/params.h"

namespace octad::cuda::sm80 {

/// Calls `compute(product, units, column)` with the dense product of each of the block's bundles (bundles.h).
template <class Compute>
__device__ __forceinline__ void for_each_tile(const Experts& experts, const Units& first_units,
                                              const Compute& compute) {
  const uint32_t bundles = experts.order.count_bundles();
#pragma unroll 1
  for (uint32_t unit = blockIdx.x;; unit += gridDim.x) {
    const auto [bundle, column] = experts.order.find(unit, bundles);
    if (bundle.rows == 0) return;
    Units units = first_units;
    units.data += bundle.expert * experts.product.w.stride_bytes;
    compute(experts.product.product(bundle.expert, bundle.range()), units, static_cast<int>(column));
    // The next tile fills the same shared memory.
    __syncthreads();
  }
}

}  // namespace octad::cuda::sm80
