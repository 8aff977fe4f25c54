// The rule that turns a block's largest magnitude into its scale.
#pragma once

#include <cstdint>

#include "formats/minifloat.h"

namespace octad {

/// Columns in a block, and rows in a square one.
constexpr int kBlockSize = 128;

/// Keeps the scale of an all-zero block finite and invertible.
constexpr float kSmallestAmax = 1e-10f;

/// Takes the largest of the block's float32 magnitudes, compared as integers so that a NaN wins.
/// A code is then `e4m3_from_float(x * (1.0f / scale))`.
OCTAD_INLINE float e4m3_block_scale(uint32_t amax_bits) {
  if (amax_bits >= kFloatInfinityBits) return float_from_bits(kFloatNanBits);
  const float amax = float_from_bits(amax_bits);
  return (amax > kSmallestAmax ? amax : kSmallestAmax) / kE4M3Max;
}

}  // namespace octad
