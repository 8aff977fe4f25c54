// One instruction set's micro-kernels over a contiguous run of elements, as the drivers see them.
#pragma once

#include <cstdint>

#include "octad/tensor_view.h"

namespace octad::cpu {

constexpr int kCacheLineBytes = 64;

/// They take any count, and touch no memory past it.
struct RowKernels {
  /// `to = from * factor`. `from` may hold codes.
  void (*convert)(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count, float factor);
  /// Raises each block's entry in `amax_bits` to the largest float32 magnitude in that block.
  void (*raise_amax)(const void* x, DType dtype, int64_t count, uint32_t* amax_bits);
  /// The codes of `x` times each block's entry in `inverse_scales`.
  void (*encode)(const void* x, DType dtype, int64_t count, const float* inverse_scales, uint8_t* codes);
};

namespace avx2 {
extern const RowKernels kRowKernels;
}
namespace avx512 {
extern const RowKernels kRowKernels;
}
namespace neon {
extern const RowKernels kRowKernels;
}

}  // namespace octad::cpu
