// Eight neighbouring elements of a row, in registers: the unit in which threads read a strided matrix.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/elements.cuh"
#include "formats/gpu_tiles.h"
#include "formats/operands.h"

namespace octad::cuda {

constexpr int kPieceElements = 8;

template <DType kType>
struct Piece {
  static constexpr int kElementBytes = kType == DType::kFloat32 ? 4 : kType == DType::kE4M3 ? 1 : 2;
  static constexpr int kWords = kPieceElements * kElementBytes / 4;
  /// What `load_aligned` needs of an address.
  static constexpr int kAlignmentBytes = kWords == 2 ? 8 : 16;
  using Bits =
      std::conditional_t<kElementBytes == 4, uint32_t, std::conditional_t<kElementBytes == 2, uint16_t, uint8_t>>;

  uint32_t words[kWords];

  static __device__ __forceinline__ Piece load_aligned(const void* source) {
    using Vector = std::conditional_t<kWords == 2, uint2, uint4>;
    Vector vectors[sizeof(Piece) / sizeof(Vector)];
#pragma unroll
    for (int i = 0; i < sizeof(Piece) / sizeof(Vector); ++i) vectors[i] = static_cast<const Vector*>(source)[i];
    return bit_cast<Piece>(vectors);
  }

  /// Gives zeros beyond the matrix. `col` is a multiple of 8; `aligned` is `has_aligned_rows(matrix, kAlignmentBytes)`.
  static __device__ __forceinline__ Piece load(const Matrix& matrix, int64_t row, int64_t col, bool aligned) {
    Piece piece{};
    if (row >= matrix.rows) return piece;
    if (aligned && col + kPieceElements <= matrix.cols) {
      return load_aligned(static_cast<const Bits*>(matrix.data) + row * matrix.row_stride + col);
    }
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) {
      const uint32_t bits = col + i < matrix.cols ? *matrix.at<Bits>(row, col + i) : 0;
      piece.words[i * kElementBytes / 4] |= bits << (i * kElementBytes % 4 * 8);
    }
    return piece;
  }

  /// Elements `2 * index` and the next.
  __device__ __forceinline__ float2 pair(int index) const {
    if constexpr (kType == DType::kFloat32) {
      return {__uint_as_float(words[2 * index]), __uint_as_float(words[2 * index + 1])};
    } else if constexpr (kType == DType::kE4M3) {
      return widen_pair<DType::kFloat16>(halves_from_codes(words[index / 2] >> (index % 2 * 16)));
    } else {
      return widen_pair<kType>(words[index]);
    }
  }

  /// Drops what lies beyond the matrix.
  __device__ __forceinline__ void store(const Matrix& matrix, int64_t row, int64_t col, bool aligned) const {
    if (row >= matrix.rows) return;
    if (aligned && col + kPieceElements <= matrix.cols) {
      using Vector = std::conditional_t<kWords == 2, uint2, uint4>;
      auto* target = reinterpret_cast<Vector*>(static_cast<Bits*>(matrix.data) + row * matrix.row_stride + col);
#pragma unroll
      for (int i = 0; i < sizeof(Piece) / sizeof(Vector); ++i) {
        if constexpr (kWords == 2) {
          target[i] = {words[0], words[1]};
        } else {
          target[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) {
      const uint32_t bits = words[i * kElementBytes / 4] >> (i * kElementBytes % 4 * 8);
      if (col + i < matrix.cols) *matrix.at<Bits>(row, col + i) = static_cast<Bits>(bits);
    }
  }
};

using CodePiece = Piece<DType::kE4M3>;

/// A piece of a quantized matrix, packed or not. `aligned` is as for `Piece::load`.
__device__ __forceinline__ CodePiece load_codes(const ScaledMatrix& q, int64_t row, int64_t col, bool aligned) {
  const Matrix& codes = q.values;
  if (q.packing == Packing::kStrided) return CodePiece::load(codes, row, col, aligned);
  if (row >= codes.rows || col >= codes.cols) return {};
  return CodePiece::load_aligned(static_cast<const uint8_t*>(codes.data) +
                                 gpu_tiles::offset(codes.rows, codes.cols, row, col));
}

}  // namespace octad::cuda
