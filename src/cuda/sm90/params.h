// What the host hands to the Hopper kernels.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/sm90/plan.h"
#include "formats/operands.h"

namespace octad::cuda::sm90 {

/// For a kernel that quantizes the tokens from `first_token` on into `product.a` (tiled/rolling.cuh).
struct Rolling {
  Matrix floats;
  int first_token;
  /// Tokens claimed, then for each tile of tokens how many are written.
  uint32_t* counters;
};

struct KernelParams {
  /// Unless the weights are packed.
  CUtensorMap weight_map;
  /// For tiled kernels only; the second only if K is not split.
  CUtensorMap token_map;
  CUtensorMap output_map;

  Product product;
  Rolling rolling;
  int k_blocks;
  int rows;
  int splits;
  /// `k_blocks / splits`, and `2^16 / splits` rounded up: a division in a kernel takes as long as a stage.
  int k_blocks_per_split;
  uint32_t inverse_splits;
  int stages;
  Sharing sharing;
  bool is_persistent;
  /// The output is 16-bit, and its rows start and end at multiples of 16 bytes.
  bool has_tma_output;
  /// No other block reads the same weights later.
  bool reads_weights_once;
  /// Tiles along each side, counting a pair that shares an operand as one.
  int token_units;
  int row_units;
  int band_units;
  int hint;
  int order;
};

using Kernel = void (*)(KernelParams);

/// The compiled kernel for an entry of `kTiles` of that family.
Kernel decode_kernel(int instance, DType activations);
Kernel tiled_kernel(int instance);

/// `Instances::get<instance>()`, for an instance that is known only at run time.
template <class Instances, size_t kInstance = 0>
Kernel look_up(int instance) {
  if constexpr (kInstance == kTiles.size()) {
    return nullptr;
  } else {
    return instance == kInstance ? Instances::template get<kInstance>() : look_up<Instances, kInstance + 1>(instance);
  }
}

}  // namespace octad::cuda::sm90
