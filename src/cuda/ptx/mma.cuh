// The warp-level matrix products of sm_80 and later, and the load that feeds them.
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

/// `d[16, 8] += a[16, 32] @ b[8, 32].T` in int8, with eight terms of each row in a lane.
__device__ __forceinline__ void mma(int (&d)[4], uint2 upper, uint2 lower, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
}

/// Loads four matrices of 8 rows by 16 bytes from shared memory. Lane l names row l mod 8 of matrix l / 8, and gets
/// word l mod 4 of row l / 4 of each.
__device__ __forceinline__ uint4 load_matrices(uint32_t address) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

}  // namespace octad::cuda::ptx
