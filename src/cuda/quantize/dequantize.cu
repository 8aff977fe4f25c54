// Codes times scales. A thread takes one piece.
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/share.cuh"

namespace octad::cuda {
namespace {

struct DequantizeParams {
  Tiling tiling;
  Divisor block_rows;
  Divisor block_cols;
  bool is_aligned;
  /// Whether no piece lies in two blocks.
  bool has_scale_per_piece;
  QuantizedStack q;
  Stack out;
};

__device__ __forceinline__ FloatPiece decode(const CodePiece& codes, DType dtype) {
  if (dtype == DType::kE4M3) return widen(codes);
  const auto each_as = [&](DType known) {
    return make_piece<DType::kFloat32>(
        [&](int i) { return Matrix::code_value(known, static_cast<uint8_t>(codes.words[i / 4] >> i % 4 * 8)); });
  };
  return dtype == DType::kInt8 ? each_as(DType::kInt8) : each_as(DType::kE4M3Fnuz);
}

__device__ __forceinline__ float scale_at(const DequantizeParams& p, const Share& share, int offset) {
  const uint32_t row = p.block_rows.divide(share.row).quotient;
  if (!p.q.scales.has_row(row)) return float_from_bits(kFloatNanBits);
  return p.q.scales.load(share.batch, row, p.block_cols.divide(share.col + offset).quotient);
}

template <DType kType>
__global__ void __launch_bounds__(kMostTeamLanes, 2) dequantize(const __grid_constant__ DequantizeParams p) {
  const Share share = one_piece(p.tiling, p.out, p.is_aligned);
  if (!share.has(0)) return;
  CodePiece codes[1];
  share.load(codes, p.q.codes);
  if (p.has_scale_per_piece) {
    const float scale = scale_at(p, share, 0);
    const FloatPiece values = decode(codes[0], p.q.codes.dtype);
    return share.store({make_piece<kType>([&](int i) { return element(values, i) * scale; })}, p.out);
  }
  auto bytes = bit_cast<uint64_t>(codes[0]);
#pragma unroll 1
  for (int i = 0; i < min(share.elements(0), kPieceElements); ++i, bytes >>= 8) {
    const float value = Matrix::code_value(p.q.codes.dtype, static_cast<uint8_t>(bytes)) * scale_at(p, share, i);
    const auto rounded =
        static_cast<typename Piece<kType>::Bits>(make_piece<kType>([&](int) { return value; }).words[0]);
    share.address<kType>(p.out, 0)[i * p.out.col_stride] = rounded;
  }
}

}  // namespace

void launch_dequantize(const QuantizedStack& q, const Stack& out, const Queue& queue) {
  const Tiling tiling = tiling_of_pieces(out);
  launch(for_float_type(out.dtype, [](auto type) { return &dequantize<type.value>; }),
         {tiling.blocks(), tiling.threads()},
         DequantizeParams{tiling, Divisor(q.block_rows), Divisor(q.block_cols),
                          has_aligned_pieces(q.codes) && has_aligned_pieces(out),
                          q.block_cols % kPieceElements == 0 || q.block_cols >= out.cols, q, out},
         queue);
}

}  // namespace octad::cuda
