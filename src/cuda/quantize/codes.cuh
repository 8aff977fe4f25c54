// `QuantizeRule`'s steps on whole pieces, with the hardware's conversions where they give the same bits.
#pragma once

#include <cstdint>

#include "cuda/quantize/floats.cuh"
#include "formats/block_scale.h"

namespace octad::cuda {

/// The largest magnitude in `kPieces` pieces, as float32 bits; a NaN wins.
template <int kPieces, DType kType>
__device__ __forceinline__ uint32_t amax_bits_of(const Piece<kType>* pieces) {
  if constexpr (kType == DType::kFloat32) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (const uint32_t word : pieces[i].words) amax = max(amax, word & kFloatMagnitudeMask);
    }
    return amax;
  } else {
    auto largest = bit_cast<PairOf<kType>>(0U);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
#pragma unroll
      for (const uint32_t word : pieces[i].words)
        largest = __hmax2_nan(largest, __habs2(bit_cast<PairOf<kType>>(word)));
    }
    const float2 wide = widen_pair<kType>(bit_cast<uint32_t>(largest));
    return max(__float_as_uint(wide.x), __float_as_uint(wide.y));
  }
}

template <DType kType>
__device__ __noinline__ uint32_t finite_amax_bits(Piece<kType> piece) {
  constexpr QuantizeRule kSkipping{.skips_non_finite = true};
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) amax = max(amax, kSkipping.magnitude_bits(element(piece, i)));
  return amax;
}

/// The largest of the rule's `magnitude_bits`.
template <int kPieces, DType kType>
__device__ __forceinline__ uint32_t amax_bits_of(const Piece<kType>* pieces, const QuantizeRule& rule) {
  uint32_t amax = amax_bits_of<kPieces>(pieces);
  if (amax < kFloatInfinityBits || !rule.skips_non_finite) return amax;
  amax = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) amax = max(amax, finite_amax_bits(pieces[i]));
  return amax;
}

#if __CUDA_ARCH__ >= 890
__device__ __forceinline__ CodePiece e4m3_codes(FloatPiece values) {
  // Spelled out, the second conversion of a word merges the halves; CUDA's function leaves that to three more steps.
  const auto four = [&](int first) {
    uint32_t word = 0;
    asm("{.reg .b16 low, high;"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        "mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(element(values, first)), "f"(element(values, first + 1)), "f"(element(values, first + 2)),
          "f"(element(values, first + 3)));
    return word;
  };
  return {{four(0), four(4)}};
}
#else
// CUDA's own stand-in for the instruction goes through float64.
inline __device__ __noinline__ CodePiece e4m3_codes(FloatPiece values) {
  CodePiece codes{};
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i)
    codes.words[i / 4] |= uint32_t{e4m3_from_float(element(values, i))} << i % 4 * 8;
  return codes;
}
#endif

/// Saturates, and gives 0 for a NaN.
template <bool kTruncates>
__device__ __forceinline__ CodePiece int8_codes(const FloatPiece& values) {
  const auto shift_in = [&](int index, uint32_t higher) {
    const float2 pair = values.pair(index);
    const auto whole = [](float value) { return kTruncates ? __float2int_rz(value) : __float2int_rn(value); };
    uint32_t word = 0;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(whole(pair.y)), "r"(whole(pair.x)), "r"(higher));
    return word;
  };
  return {{shift_in(0, shift_in(1, 0)), shift_in(2, shift_in(3, 0))}};
}

/// 0xff in each byte that is an e4m3 NaN, and 0 in the others.
__device__ __forceinline__ uint32_t nan_bytes(uint32_t codes) {
  return ((((codes & 0x7f7f7f7f) + 0x01010101) >> 7) & 0x01010101) * 0xff;
}

/// `fnuz_from_e4m3` of four codes.
__device__ __forceinline__ uint32_t fnuz_from_four(uint32_t codes) {
  const uint32_t signs_of_nonzeros = ((codes & 0x7f7f7f7f) + 0x7f7f7f7f) & 0x80808080;
  const uint32_t nans = nan_bytes(codes);
  return (codes & (signs_of_nonzeros | 0x7f7f7f7f) & ~nans) | (nans & 0x80808080);
}

template <DType kType>
__device__ __forceinline__ FloatPiece times(const Piece<kType>& piece, float factor) {
  return make_piece<DType::kFloat32>([&](int i) { return __fmul_rn(element(piece, i), factor); });
}

/// The rule's `code` of each value times the inverse of its piece's scale. It branches once for all pieces.
template <DType kType, int kPieces>
__device__ __forceinline__ void encode(CodePiece (&codes)[kPieces], const Piece<kType> (&pieces)[kPieces],
                                       const float (&inverses)[kPieces], const QuantizeRule& rule) {
  const auto encode_all = [&](const auto& to_codes) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) codes[i] = to_codes(times(pieces[i], inverses[i]));
  };
  if (rule.code_dtype == DType::kInt8) {
    if (rule.truncates) return encode_all([](const FloatPiece& values) { return int8_codes<true>(values); });
    return encode_all([](const FloatPiece& values) { return int8_codes<false>(values); });
  }
  const bool is_fnuz = rule.code_dtype == DType::kE4M3Fnuz;
  if (is_fnuz) {
    encode_all([](const FloatPiece& values) { return e4m3_codes(times(values, 2)); });
  } else {
    encode_all([](const FloatPiece& values) { return e4m3_codes(values); });
  }
  const auto change_all = [&](const auto& change) {
#pragma unroll
    for (CodePiece& piece : codes) piece = {{change(piece.words[0]), change(piece.words[1])}};
  };
  if (rule.skips_non_finite) change_all([](uint32_t four) { return four & ~nan_bytes(four); });
  if (is_fnuz) change_all([](uint32_t four) { return fnuz_from_four(four); });
}

}  // namespace octad::cuda
