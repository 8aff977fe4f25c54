// Warpgroup matrix products of 8-bit tiles in shared memory, and the register budget of a warpgroup. The type of
// the sums says what the codes are: float for E4M3, int for int8. 16-bit products name their type, and may take their
// tall operand from registers.
//
// A product is 64 rows by N columns. Warp w holds rows 16w to 16w + 15, as N / 8 quads of registers: in quad q,
// lane l has columns 8q + 2(l mod 4) and the next, first of row l / 4 and then of row l / 4 + 8.
#pragma once

#include <cstdint>

#include "octad/tensor_view.h"

namespace octad::cuda::ptx {

// An asm statement must spell out its registers, so each width's list extends the one before. The descriptors and
// the flag are in-out operands only so that they come first, with the same numbers at every width.
// clang-format off
#define OCTAD_REGISTERS_8 "%3, %4, %5, %6"
#define OCTAD_REGISTERS_16 OCTAD_REGISTERS_8 ", %7, %8, %9, %10"
#define OCTAD_REGISTERS_32 OCTAD_REGISTERS_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define OCTAD_REGISTERS_48 OCTAD_REGISTERS_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define OCTAD_REGISTERS_64 OCTAD_REGISTERS_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define OCTAD_REGISTERS_80 OCTAD_REGISTERS_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define OCTAD_REGISTERS_96 OCTAD_REGISTERS_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define OCTAD_REGISTERS_112 OCTAD_REGISTERS_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define OCTAD_REGISTERS_128 OCTAD_REGISTERS_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define OCTAD_REGISTERS_144 OCTAD_REGISTERS_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define OCTAD_REGISTERS_160 OCTAD_REGISTERS_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define OCTAD_REGISTERS_176 OCTAD_REGISTERS_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define OCTAD_REGISTERS_192 OCTAD_REGISTERS_176 ", %91, %92, %93, %94, %95, %96, %97, %98"

#define OCTAD_QUAD(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define OCTAD_OPERANDS_8(c) OCTAD_QUAD(c, 0)
#define OCTAD_OPERANDS_16(c) OCTAD_OPERANDS_8(c), OCTAD_QUAD(c, 4)
#define OCTAD_OPERANDS_32(c) OCTAD_OPERANDS_16(c), OCTAD_QUAD(c, 8), OCTAD_QUAD(c, 12)
#define OCTAD_OPERANDS_48(c) OCTAD_OPERANDS_32(c), OCTAD_QUAD(c, 16), OCTAD_QUAD(c, 20)
#define OCTAD_OPERANDS_64(c) OCTAD_OPERANDS_48(c), OCTAD_QUAD(c, 24), OCTAD_QUAD(c, 28)
#define OCTAD_OPERANDS_80(c) OCTAD_OPERANDS_64(c), OCTAD_QUAD(c, 32), OCTAD_QUAD(c, 36)
#define OCTAD_OPERANDS_96(c) OCTAD_OPERANDS_80(c), OCTAD_QUAD(c, 40), OCTAD_QUAD(c, 44)
#define OCTAD_OPERANDS_112(c) OCTAD_OPERANDS_96(c), OCTAD_QUAD(c, 48), OCTAD_QUAD(c, 52)
#define OCTAD_OPERANDS_128(c) OCTAD_OPERANDS_112(c), OCTAD_QUAD(c, 56), OCTAD_QUAD(c, 60)
#define OCTAD_OPERANDS_144(c) OCTAD_OPERANDS_128(c), OCTAD_QUAD(c, 64), OCTAD_QUAD(c, 68)
#define OCTAD_OPERANDS_160(c) OCTAD_OPERANDS_144(c), OCTAD_QUAD(c, 72), OCTAD_QUAD(c, 76)
#define OCTAD_OPERANDS_176(c) OCTAD_OPERANDS_160(c), OCTAD_QUAD(c, 80), OCTAD_QUAD(c, 84)
#define OCTAD_OPERANDS_192(c) OCTAD_OPERANDS_176(c), OCTAD_QUAD(c, 88), OCTAD_QUAD(c, 92)

/// `d = a @ b.T`, or `d += a @ b.T`, over 32 terms.
#define OCTAD_DEFINE_WGMMA_OF(N, Sum, constraint, types, signs)                                            \
  __device__ __forceinline__ void wgmma(Sum (&d)[(N) / 2], uint64_t a, uint64_t b, int accumulate) {       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"                                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32." types " {" OCTAD_REGISTERS_##N "}, "        \
                 "%0, %1, p" signs "; }"                                                                   \
                 : "+l"(a), "+l"(b), "+r"(accumulate), OCTAD_OPERANDS_##N(constraint));                    \
  }
#define OCTAD_DEFINE_WGMMA(N)                                         \
  OCTAD_DEFINE_WGMMA_OF(N, float, "+f", "f32.e4m3.e4m3", ", 1, 1")    \
  OCTAD_DEFINE_WGMMA_OF(N, int, "+r", "s32.s8.s8", "")

/// `d = a @ b.T`, or `d += a @ b.T`, over 16 terms. `a_numbers` follow those of `d`.
#define OCTAD_WGMMA_16_BIT(N, type, a_numbers)                                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"                                                   \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type                             \
               " {" OCTAD_REGISTERS_##N "}, {" a_numbers "}, %1, p, 1, 1, 0; }"                            \
               : "+r"(unused), "+l"(b), "+r"(accumulate), OCTAD_OPERANDS_##N("+f")                         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w))
#define OCTAD_DEFINE_WGMMA_16_BIT(N, a_numbers)                                                            \
  template <DType kType>                                                                                   \
  __device__ __forceinline__ void wgmma(float (&d)[(N) / 2], const uint4& a, uint64_t b, int accumulate) { \
    int unused = 0;                                                                                        \
    if constexpr (kType == DType::kFloat16) {                                                              \
      OCTAD_WGMMA_16_BIT(N, "f16", a_numbers);                                                             \
    } else {                                                                                               \
      OCTAD_WGMMA_16_BIT(N, "bf16", a_numbers);                                                            \
    }                                                                                                      \
  }

/// `d += a @ b.T` over 16 terms of two tiles.
template <DType kType>
__device__ __forceinline__ void wgmma(float (&d)[64], uint64_t a, uint64_t b) {
  int accumulate = 1;
#define OCTAD_WGMMA_OF_TILES(type)                                                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"                                                   \
               "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                                \
               " {" OCTAD_REGISTERS_128 "}, %0, %1, p, 1, 1, 0, 0; }"                                      \
               : "+l"(a), "+l"(b), "+r"(accumulate), OCTAD_OPERANDS_128("+f"))
  if constexpr (kType == DType::kFloat16) {
    OCTAD_WGMMA_OF_TILES("f16");
  } else {
    OCTAD_WGMMA_OF_TILES("bf16");
  }
}
// clang-format on

OCTAD_DEFINE_WGMMA(8)
OCTAD_DEFINE_WGMMA(16)
OCTAD_DEFINE_WGMMA(32)
OCTAD_DEFINE_WGMMA(48)
OCTAD_DEFINE_WGMMA(64)
OCTAD_DEFINE_WGMMA(80)
OCTAD_DEFINE_WGMMA(96)
OCTAD_DEFINE_WGMMA(112)
OCTAD_DEFINE_WGMMA(128)
OCTAD_DEFINE_WGMMA(144)
OCTAD_DEFINE_WGMMA(160)
OCTAD_DEFINE_WGMMA(176)
OCTAD_DEFINE_WGMMA(192)

OCTAD_DEFINE_WGMMA_16_BIT(8, "%7, %8, %9, %10")
OCTAD_DEFINE_WGMMA_16_BIT(16, "%11, %12, %13, %14")
OCTAD_DEFINE_WGMMA_16_BIT(32, "%19, %20, %21, %22")
OCTAD_DEFINE_WGMMA_16_BIT(64, "%35, %36, %37, %38")
OCTAD_DEFINE_WGMMA_16_BIT(128, "%67, %68, %69, %70")

/// Describes a tile with 128-byte rows in the 128-byte swizzle, at a multiple of 1024 bytes. `address / 16` must
/// fit in 14 bits: in a cluster, the bits above a shared address's 18 hold the block's rank.
__device__ __forceinline__ uint32_t tile_handle(uint32_t address) { return (address & 0x3ffff) >> 4; }
constexpr int kHandlesPerRow = 128 / 16;

/// Adding to a descriptor moves it as adding to its handle does. That takes one instruction, and making another three.
__device__ __forceinline__ uint64_t descriptor(uint32_t handle) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRowsApart = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowsApart | handle;
}

/// Starts `d = a @ b.T`, or with `kAdds` `d += a @ b.T`, over `kTerms` of two tiles. A handle counts 16 terms.
/// With a 16-bit `kType`, those are bytes.
template <int kTerms = 128, bool kAdds = false, DType kType = DType::kE4M3, class Sum, int kRegisters>
__device__ __forceinline__ void start_product(Sum (&d)[kRegisters], uint32_t a_handle, uint32_t b_handle) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (uint32_t step = 0; step < kTerms / 32; ++step) {
    if constexpr (kType == DType::kE4M3) {
      wgmma(d, descriptor(a_handle) + 2 * step, descriptor(b_handle) + 2 * step, kAdds || step > 0 ? 1 : 0);
    } else {
      static_assert(kAdds);
      wgmma<kType>(d, descriptor(a_handle) + 2 * step, descriptor(b_handle) + 2 * step);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Starts `d += a @ b.T`, or without `kAdds` `d = a @ b.T`, over the 64 terms of a 16-bit tile. `a` must keep its
/// values until the product has finished.
template <DType kType, bool kAdds = true, int kRegisters>
__device__ __forceinline__ void add_product(float (&d)[kRegisters], uint4 (&a)[4], uint64_t b) {
#pragma unroll
  for (uint4& step : a) asm volatile("" : "+r"(step.x), "+r"(step.y), "+r"(step.z), "+r"(step.w));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (uint32_t step = 0; step < 4; ++step) {
    wgmma<kType>(d, a[step], b + 2 * step, kAdds || step > 0 ? 1 : 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the latest `kRunning` products may still be running.
template <int kRunning>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
}

/// Follows the wait for `d`, and keeps the compiler from reading it earlier.
template <int kRegisters>
__device__ __forceinline__ void claim(float (&d)[kRegisters]) {
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void claim(int (&d)[kRegisters]) {
#pragma unroll
  for (int i = 0; i < kRegisters; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace octad::cuda::ptx
