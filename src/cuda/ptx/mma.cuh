// The warp-level matrix product of sm_80 and later.
#pragma once

#include <cstdint>

namespace octad::cuda::ptx {

/// `d[16, 8] += a[16, 16] @ b[8, 16].T` in float16 or bfloat16. With g = lane / 4, a lane holds four terms of row g
/// of `a` in `upper`, the same terms of row g + 8 in `lower` and of row g of `b`. `d` is a quad as in wgmma.cuh.
template <bool kBFloat16>
__device__ __forceinline__ void mma(float (&d)[4], uint2 upper, uint2 lower, uint2 b) {
#define OCTAD_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))
  if constexpr (kBFloat16) {
    OCTAD_MMA("bf16");
  } else {
    OCTAD_MMA("f16");
  }
#undef OCTAD_MMA
}

}  // namespace octad::cuda::ptx
