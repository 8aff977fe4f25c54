// Pieces of floats, element by element.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/piece.cuh"

namespace octad::cuda {

using FloatPiece = Piece<DType::kFloat32>;

/// Two elements of a 16-bit type.
template <DType kType>
using PairOf = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;

/// Picks the instance of a kernel: calls `pick` with the type as a `std::integral_constant`.
template <class Pick>
auto for_float_type(DType dtype, const Pick& pick) {
  return dtype == DType::kFloat32   ? pick(std::integral_constant<DType, DType::kFloat32>{})
         : dtype == DType::kFloat16 ? pick(std::integral_constant<DType, DType::kFloat16>{})
                                    : pick(std::integral_constant<DType, DType::kBFloat16>{});
}

template <DType kType>
__device__ __forceinline__ FloatPiece widen(const Piece<kType>& piece) {
  float2 pairs[kPieceElements / 2];
#pragma unroll
  for (int i = 0; i < kPieceElements / 2; ++i) pairs[i] = piece.pair(i);
  return bit_cast<FloatPiece>(pairs);
}

/// The piece whose element `i` is `value(i)`, rounded.
template <DType kType, class Value>
__device__ __forceinline__ Piece<kType> make_piece(const Value& value) {
  Piece<kType> piece;
#pragma unroll
  for (int i = 0; i < Piece<kType>::kWords; ++i) {
    if constexpr (kType == DType::kFloat32) {
      piece.words[i] = __float_as_uint(value(i));
    } else {
      piece.words[i] = narrow_pair<kType>(value(2 * i), value(2 * i + 1));
    }
  }
  return piece;
}

template <DType kType>
__device__ __forceinline__ float element(const Piece<kType>& piece, int index) {
  const float2 pair = piece.pair(index / 2);
  return index % 2 == 0 ? pair.x : pair.y;
}

template <DType kType>
__device__ __forceinline__ void store_aligned(const Piece<kType>& piece, void* target) {
  const uint32_t* words = piece.words;
  if constexpr (Piece<kType>::kWords == 2) {
    *static_cast<uint2*>(target) = {words[0], words[1]};
  } else {
#pragma unroll
    for (int i = 0; i < Piece<kType>::kWords; i += 4) {
      // The compiler splits a plain assignment into four where it merges the ends of two branches.
      __stwb(static_cast<uint4*>(target) + i / 4, {words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
}

}  // namespace octad::cuda
