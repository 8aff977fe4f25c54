// The same values in another form: scales in another layout or for finer blocks, and e4m3fnuz codes for e4m3.
#include "cuda/quantize/codes.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/share.cuh"

namespace octad::cuda {
namespace {

struct ScaleParams {
  Tiling tiling;
  Conversion conversion;
};

__global__ void convert_scales(const __grid_constant__ ScaleParams p) {
  const ScaleGrid& grid = p.conversion.to.scales;
  const auto [batch, row, col] = p.tiling.cell(blockIdx.x, threadIdx.x);
  if (row < grid.rows && col < grid.cols) p.conversion.copy_scale(batch, row, col);
}

struct CodeParams {
  Tiling tiling;
  bool is_aligned;
  Stack from;
  Stack to;
};

__global__ void convert_codes(const __grid_constant__ CodeParams p) {
  const Share share = one_piece(p.tiling, p.to, p.is_aligned);
  CodePiece codes[1];
  share.load(codes, p.from);
  if (p.from.dtype != p.to.dtype) codes[0] = {{fnuz_from_four(codes[0].words[0]), fnuz_from_four(codes[0].words[1])}};
  share.store(codes, p.to);
}

}  // namespace

void launch_convert(const Conversion& conversion, const Queue& queue) {
  const auto& [from, to] = conversion;
  const Tiling scales(scale_batches(to), to.scales.rows, to.scales.cols);
  launch(convert_scales, {scales.blocks(), scales.threads()}, ScaleParams{scales, conversion}, queue);
  if (!conversion.writes_codes()) return;
  const Tiling pieces = tiling_of_pieces(to.codes);
  launch(convert_codes, {pieces.blocks(), pieces.threads()},
         CodeParams{pieces, has_aligned_pieces(from.codes) && has_aligned_pieces(to.codes), from.codes, to.codes},
         queue);
}

}  // namespace octad::cuda
