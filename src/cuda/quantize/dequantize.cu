// Codes times scales. A thread takes one piece, and threads take the pieces in row-major order.
#include "cuda/alignment.h"
#include "cuda/piece.cuh"
#include "cuda/quantize/kernels.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;

struct DequantizeParams {
  ScaledMatrix q;
  Matrix out;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads) dequantize(const __grid_constant__ DequantizeParams p) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t pieces_per_row = ceil_div(p.out.cols, kPieceElements);
  const int64_t row = index / pieces_per_row;
  const int64_t col = index % pieces_per_row * kPieceElements;
  if (row >= p.out.rows) return;
  const CodePiece codes = load_codes(p.q, row, col, has_aligned_rows(p.q.values, CodePiece::kAlignmentBytes));
  const float scale = *p.q.scale_at(row, col / kBlockSize);
  Piece<kType> values;
#pragma unroll
  for (int i = 0; i < kPieceElements / 2; ++i) {
    const float2 pair = codes.pair(i);
    if constexpr (kType == DType::kFloat32) {
      values.words[2 * i] = __float_as_uint(pair.x * scale);
      values.words[2 * i + 1] = __float_as_uint(pair.y * scale);
    } else {
      values.words[i] = narrow_pair<kType>(pair.x * scale, pair.y * scale);
    }
  }
  values.store(p.out, row, col, has_aligned_rows(p.out, Piece<kType>::kAlignmentBytes));
}

}  // namespace

void launch_dequantize(const ScaledMatrix& q, const Matrix& out, const Queue& queue) {
  const auto kernel = out.dtype == DType::kFloat32   ? dequantize<DType::kFloat32>
                      : out.dtype == DType::kFloat16 ? dequantize<DType::kFloat16>
                                                     : dequantize<DType::kBFloat16>;
  const int64_t pieces = out.rows * ceil_div(out.cols, kPieceElements);
  launch(kernel, {.blocks = ceil_div(pieces, kThreads), .threads = kThreads}, DequantizeParams{q, out}, queue);
}

}  // namespace octad::cuda
