// The pieces of a matrix that one thread reads and writes, at any strides and alignment.
//
// Code for single elements is long and seldom runs, so it is kept out of line.
#pragma once

#include <cstdint>

#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/floats.cuh"
#include "cuda/quantize/plan.h"

namespace octad::cuda {

static_assert(kPieceCols == kPieceElements);

/// The first `count` elements from `first` on, and then zeros.
template <DType kType>
__device__ __noinline__ Piece<kType> gather(void* first, int64_t stride, int count) {
  const bool aligned = stride == 1 && is_aligned(first, Piece<kType>::kAlignmentBytes);
  return Piece<kType>::load({first, kType, 1, count, 0, stride}, 0, 0, aligned);
}

template <DType kType>
__device__ __noinline__ void scatter(Piece<kType> piece, void* first, int64_t stride, int count) {
  const bool aligned = stride == 1 && is_aligned(first, Piece<kType>::kAlignmentBytes);
  piece.store({first, kType, 1, count, 0, stride}, 0, 0, aligned);
}

/// As `gather`, from a matrix of any float type.
__device__ __forceinline__ FloatPiece gather_floats(const Matrix& matrix, int64_t row, int64_t col, int count) {
  if (matrix.dtype == DType::kFloat32) {
    return gather<DType::kFloat32>(matrix.at<float>(row, col), matrix.col_stride, count);
  }
  const auto halves = gather<DType::kFloat16>(matrix.at<uint16_t>(row, col), matrix.col_stride, count);
  return matrix.dtype == DType::kFloat16 ? widen(halves) : widen(bit_cast<Piece<DType::kBFloat16>>(halves));
}

/// Evenly spaced pieces, of which those before `end_row` and `end_col` exist. The others read as zeros.
struct Share {
  uint32_t batch;
  uint32_t row;
  uint32_t col;
  uint32_t end_row;
  uint32_t end_col;
  uint32_t row_step;
  uint32_t col_step;
  /// Whether every piece that exists is whole, contiguous and aligned.
  bool is_aligned;

  __device__ __forceinline__ bool has(int piece) const {
    // Where `&&` becomes a branch, the compiler works the coordinates out again on each side of it.
    return (row + piece * row_step < end_row) & (col + piece * col_step < end_col);
  }

  /// The elements from a piece's first to the end of its row.
  __device__ __forceinline__ int elements(int piece) const {
    return has(piece) ? static_cast<int>(end_col - col - piece * col_step) : 0;
  }

  template <DType kType>
  __device__ __forceinline__ auto* address(const Stack& stack, int piece) const {
    const int64_t col_stride = is_aligned ? 1 : stack.col_stride;
    return static_cast<typename Piece<kType>::Bits*>(stack.data) +
           (batch * stack.batch_stride + row * stack.row_stride + col * col_stride) +
           piece * (row_step * stack.row_stride + col_step * col_stride);
  }

  template <DType kType, int kPieces>
  __device__ __forceinline__ void load(Piece<kType> (&pieces)[kPieces], const Stack& stack) const {
    if (is_aligned) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const void* source = address<kType>(stack, i);
        pieces[i] = {};
        if (has(i)) pieces[i] = Piece<kType>::load_aligned(source);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      pieces[i] = gather<kType>(address<kType>(stack, i), stack.col_stride, elements(i));
  }

  template <DType kType, int kPieces>
  __device__ __forceinline__ void store(const Piece<kType> (&pieces)[kPieces], const Stack& stack) const {
    if (is_aligned) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        void* target = address<kType>(stack, i);
        if (has(i)) store_aligned(pieces[i], target);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) scatter(pieces[i], address<kType>(stack, i), stack.col_stride, elements(i));
  }

  /// Into L2. Neighbouring threads have their pieces in one line, so few of them ask. It does not branch, so that a
  /// later `load` finds the addresses worked out.
  template <DType kType, int kPieces>
  __device__ __forceinline__ void prefetch_if(bool condition, const Stack& stack) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      ptx::prefetch_line_if(condition & (threadIdx.x % 4 == 0) & has(i), address<kType>(stack, i));
    }
  }
};

/// A thread's share under `tiling_of_pieces(stack)`.
__device__ __forceinline__ Share one_piece(const Tiling& tiling, const Stack& stack, bool is_aligned) {
  const auto [batch, row, piece] = tiling.cell(blockIdx.x, threadIdx.x);
  return {
      batch, row,       piece * kPieceElements, static_cast<uint32_t>(stack.rows), static_cast<uint32_t>(stack.cols), 0,
      0,     is_aligned};
}

}  // namespace octad::cuda
