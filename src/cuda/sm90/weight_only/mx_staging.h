// What a kernel ahead of an MXFP8 product leaves in the workspace.
//
// A code times its scale is exact in bfloat16, unless the scale is one of the largest or smallest few. The scales of a
// row that has such a one are shifted by a power of two, and a factor of its sums makes up for that.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "formats/arena.h"
#include "formats/block_scale.h"
#include "formats/gpu_fragments.h"
#include "formats/mx_product.h"

namespace octad::cuda::sm90 {

/// The scales that a row has in a stage, a byte each.
constexpr int kMxStageScales = kBlockSize / kMxBlockCols;

struct MxStaging {
  /// The workspace may be null.
  MxStaging(const MxProduct& product, void* workspace)
      : padded_rows(static_cast<int>(round_up(product.out.cols, gpu_fragments::kUnitRows))) {
    const int64_t k_blocks = ceil_div(product.w.values.cols, kBlockSize);
    Arena arena(workspace);
    tokens = arena.take(DType::kBFloat16, product.out.rows, k_blocks * kBlockSize);
    token_factors = arena.take<float>(product.out.rows * 4);
    weight_scales = arena.take<uint32_t>(k_blocks * padded_rows * kMxStageScales);
    weight_factors = arena.take<float>(product.out.cols * 4);
    bytes = arena.used_bytes();
  }

  int padded_rows;
  /// Their values, padded with zeros. Each 128 columns are in the order in which lanes hold the weights: pair p of
  /// block t is pair 4p + t.
  Matrix tokens;
  float* token_factors;
  /// `[k_blocks, padded_rows]`. Each byte is the bfloat16 exponent of 256 times a scale.
  uint32_t* weight_scales;
  /// NaN for a row with a NaN scale, as a token's is.
  float* weight_factors;
  size_t bytes;
};

/// As `prepare_quantizer_for_products`.
void prepare_mx_staging();

void launch_mx_staging(const MxProduct& product, const MxStaging& staging, const Queue& queue);

}  // namespace octad::cuda::sm90
