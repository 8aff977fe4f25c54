// Packs, unpacks or realigns a quantized matrix. A thread takes one piece of the matrix as padded for packing.
#include "cuda/alignment.h"
#include "cuda/piece.cuh"
#include "cuda/quantize/kernels.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;

struct CopyParams {
  ScaledMatrix from;
  ScaledMatrix to;
};

__global__ void __launch_bounds__(kThreads) copy(const __grid_constant__ CopyParams p) {
  const Matrix& codes = p.to.values;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPieceElements;
  if (first >= gpu_tiles::code_bytes(codes.rows, codes.cols)) return;
  const int64_t row = first / round_up(codes.cols, kBlockSize);
  const int64_t col = first % round_up(codes.cols, kBlockSize);

  const CodePiece piece = load_codes(p.from, row, col, has_aligned_rows(p.from.values, CodePiece::kAlignmentBytes));
  if (p.to.packing == Packing::kStrided) {
    piece.store(codes, row, col, has_aligned_rows(codes, CodePiece::kAlignmentBytes));
  } else {
    uint8_t* target = static_cast<uint8_t*>(codes.data) + gpu_tiles::offset(codes.rows, codes.cols, row, col);
    *reinterpret_cast<uint2*>(target) = bit_cast<uint2>(piece);
  }
  const bool starts_block = row < codes.rows && row % p.to.block_rows == 0 && col % kBlockSize == 0;
  if (starts_block && p.to.scales.data != p.from.scales.data) {
    *p.to.scale_at(row, col / kBlockSize) = *p.from.scale_at(row, col / kBlockSize);
  }
}

// A kernel that starts early may do so once the blocks of the one before it have ended, which is before their writes
// are sure to be visible. An ordinary launch waits for that too, so an empty one in between is a fence.
__global__ void fence(int /*unused*/) {}

}  // namespace

void launch_copy(const ScaledMatrix& from, const ScaledMatrix& to, const Queue& queue) {
  const int64_t pieces = gpu_tiles::code_bytes(to.values.rows, to.values.cols) / kPieceElements;
  launch(copy, {.blocks = ceil_div(pieces, kThreads), .threads = kThreads}, CopyParams{from, to}, queue);
}

void launch_fence(const Queue& queue) { launch(fence, {}, 0, queue); }

}  // namespace octad::cuda
