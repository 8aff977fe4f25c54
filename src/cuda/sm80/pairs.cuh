// The operand pairs of the main loop: how what a lane has read of one step, eight terms of each of its rows, becomes
// mma operands, and which mma multiplies them.
#pragma once

#include <tuple>

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/tiles.h"

namespace octad::cuda::sm80 {

struct IntegerPair {
  using Sum = int;
  using Tokens = uint2;

  __device__ __forceinline__ explicit IntegerPair(DType) {}
  static __device__ __forceinline__ float unit(DType) { return 1.0f; }

  __device__ __forceinline__ uint2 weight_operand(uint2 codes) const { return codes; }
  __device__ __forceinline__ uint2 token_operand(uint2 codes) const { return codes; }

  static __device__ __forceinline__ void multiply(int (&sums)[4], uint2 upper, uint2 lower, uint2 tokens) {
    ptx::mma(sums, upper, lower, tokens);
  }
};

/// Decoded weights by 16-bit tokens, or with `kCodedTokens` by codes that are decoded likewise.
template <class Decoder, bool kCodedTokens = false>
struct FloatPair {
  using Sum = float;
  using Tokens = std::conditional_t<kCodedTokens, uint2, uint4>;

  Decoder decode;

  __device__ __forceinline__ explicit FloatPair(DType codes) : decode(codes) {}
  static __device__ __forceinline__ float unit(DType codes) {
    return Decoder::unit(codes) * (kCodedTokens ? Decoder::unit(codes) : 1.0f);
  }

  __device__ __forceinline__ uint4 weight_operand(uint2 codes) const { return decode(codes); }
  __device__ __forceinline__ uint4 token_operand(uint2 codes) const { return decode(codes); }
  __device__ __forceinline__ uint4 token_operand(uint4 floats) const { return floats; }

  static __device__ __forceinline__ void multiply(float (&sums)[4], uint4 upper, uint4 lower, uint4 tokens) {
    ptx::mma<Decoder::kBFloat16>(sums, {upper.x, upper.y}, {lower.x, lower.y}, {tokens.x, tokens.y});
    ptx::mma<Decoder::kBFloat16>(sums, {upper.z, upper.w}, {lower.z, lower.w}, {tokens.z, tokens.w});
  }
};

/// 16-bit weights, or ones that were decoded as they were read, by 16-bit tokens. A step has 16 terms, and a lane four
/// of them.
template <DType kTokenType>
struct DecodedPair {
  using Sum = float;
  using Tokens = uint2;
  static constexpr DType kType = kTokenType;

  __device__ __forceinline__ explicit DecodedPair(DType) {}
  static __device__ __forceinline__ float unit(DType) { return 1.0f; }

  __device__ __forceinline__ uint2 weight_operand(uint2 floats) const { return floats; }
  __device__ __forceinline__ uint2 token_operand(uint2 floats) const { return floats; }

  static __device__ __forceinline__ void multiply(float (&sums)[4], uint2 upper, uint2 lower, uint2 tokens) {
    ptx::mma<kType == DType::kBFloat16>(sums, upper, lower, tokens);
  }
};

/// In the order of `Operands`, for those without units.
template <Operands kOperands>
using PairOf = std::tuple_element_t<
    static_cast<size_t>(kOperands),
    std::tuple<IntegerPair, IntegerPair, FloatPair<Float8Decoder<false>, true>, DecodedPair<DType::kFloat16>,
               DecodedPair<DType::kBFloat16>, FloatPair<Float8Decoder<false>>, FloatPair<Float8Decoder<true>>,
               FloatPair<Int8Decoder<false>>, FloatPair<Int8Decoder<true>>>>;

}  // namespace octad::cuda::sm80
