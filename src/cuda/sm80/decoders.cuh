// Codes to 16-bit floats, exactly and in registers.
//
// A decoder turns eight codes of one row into the operand of two mma, in the same order. What it gives is their value
// over `unit`, which the kernel multiplies in once at the end.
#pragma once

#include <cstdint>

#include "cuda/decoder.cuh"

namespace octad::cuda::sm80 {

/// `a * b + c` on pairs. sm_80 has no other bfloat16 arithmetic.
template <bool kBFloat16>
__device__ __forceinline__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = std::conditional_t<kBFloat16, __nv_bfloat162, __half2>;
  return bit_cast<uint32_t>(__hfma2(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
}

/// e4m3 and e4m3fnuz differ only in their unit and in which codes are NaN, so one kernel serves both.
template <bool kToBFloat16>
class Float8Decoder {
 public:
  static constexpr bool kBFloat16 = kToBFloat16;

  __device__ __forceinline__ explicit Float8Decoder(DType codes)
      : nan_mask_(codes == DType::kE4M3 ? 0x7f7f7f7f : 0xffffffff),
        nan_bits_((codes == DType::kE4M3 ? kE4M3Nan : kFnuzNan) * 0x01010101U) {}

  static __device__ __forceinline__ float unit(DType codes) {
    return (kBFloat16 ? 1.0f : 256.0f) * (codes == DType::kE4M3 ? 1.0f : 0.5f);
  }

  /// A NaN comes out in the first place, whichever it had: its row's sums are NaN all the same.
  __device__ __forceinline__ uint4 operator()(uint2 codes) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // The exponent lands in the wider one's low bits, so subnormals stay subnormal. In bfloat16 that leaves the value
      // 2^120 too small, and its products would underflow.
      const uint32_t spread = spread_bytes(codes, i);
      pairs[i] =
          kBFloat16 ? fma_pairs<true>(spread << 4 & 0x87f087f0, 0x7b807b80, 0x80008000) : spread << 7 & 0xbf80bf80;
    }
    if (((nan_flags(codes.x) | nan_flags(codes.y)) & 0x80808080) != 0) pairs[0] = 0x7fff7fff;
    return bit_cast<uint4>(pairs);
  }

 private:
  // Some byte has its top bit set if, and only if, some code is NaN.
  __device__ __forceinline__ uint32_t nan_flags(uint32_t codes) const {
    const uint32_t differences = (codes & nan_mask_) ^ nan_bits_;
    return (differences - 0x01010101) & ~differences;
  }

  uint32_t nan_mask_;
  uint32_t nan_bits_;
};

template <bool kToBFloat16>
struct Int8Decoder {
  static constexpr bool kBFloat16 = kToBFloat16;

  __device__ __forceinline__ explicit Int8Decoder(DType) {}

  static __device__ __forceinline__ float unit(DType) { return 1.0f; }

  __device__ __forceinline__ uint4 operator()(uint2 codes) const {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t spread = spread_bytes(codes, i);
      if constexpr (kBFloat16) {
        // 128 plus the low seven bits, less 128 or, with the sign bit, 256.
        pairs[i] = fma_pairs<true>((spread & 0x007f007f) | 0x43004300, 0x3f803f80, (spread & 0x00800080) | 0xc300c300);
      } else {
        // 1152 plus the code, less 1152.
        pairs[i] = fma_pairs<false>((spread & 0x00ff00ff) ^ 0x64806480, 0x3c003c00, 0xe480e480);
      }
    }
    return bit_cast<uint4>(pairs);
  }
};

}  // namespace octad::cuda::sm80
