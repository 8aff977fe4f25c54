// Packs, unpacks or realigns a quantized matrix, and clears words.
#include "cuda/alignment.h"
#include "cuda/divisor.h"
#include "cuda/piece.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/launches.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;

struct CopyParams {
  ScaledMatrix from;
  ScaledMatrix to;
};

// A thread takes one piece of the matrix as padded for packing.
__global__ void __launch_bounds__(kThreads) copy_codes(const __grid_constant__ CopyParams p) {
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
}

struct ScaleParams {
  Matrix from;
  Matrix to;
  Divisor tiles_across;
};

// A warp takes 8 by 4 scales, so that it uses whole sectors, or halves, whichever way the two matrices lie.
constexpr int kTileRows = 32;
constexpr int kTileCols = 8;

__global__ void __launch_bounds__(kThreads) copy_scales(const __grid_constant__ ScaleParams p) {
  ptx::allow_next_kernel();
  const auto [down, across] = p.tiles_across.divide(blockIdx.x);
  const int64_t row = down * kTileRows + threadIdx.x / 64 * 8 + threadIdx.x % 8;
  const int64_t col = across * kTileCols + threadIdx.x / 8 % kTileCols;
  ptx::wait_for_previous_kernel();
  if (row < p.to.rows && col < p.to.cols) *p.to.at<float>(row, col) = *p.from.at<float>(row, col);
}

struct ClearParams {
  uint32_t* words;
  int64_t count;
};

// Unlike a memset, it lets the kernels on both sides overlap it.
__global__ void __launch_bounds__(kThreads) clear(const ClearParams p) {
  ptx::allow_next_kernel();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (index < p.count) p.words[index] = 0;
}

// A kernel that starts early may do so once the blocks of the one before it have ended, which is before their writes
// are sure to be visible. An ordinary launch waits for that too, so an empty one in between is a fence.
__global__ void fence(int /*unused*/) {}

}  // namespace

void launch_copy_codes(const ScaledMatrix& from, const ScaledMatrix& to, const Queue& queue) {
  const int64_t pieces = gpu_tiles::code_bytes(to.values.rows, to.values.cols) / kPieceElements;
  launch(copy_codes, {.blocks = ceil_div(pieces, kThreads), .threads = kThreads}, CopyParams{from, to}, queue);
}

void launch_copy_scales(const Matrix& from, const Matrix& to, const Queue& queue) {
  const int64_t across = ceil_div(to.cols, kTileCols);
  launch(copy_scales, {.blocks = ceil_div(to.rows, kTileRows) * across, .threads = kThreads, .starts_early = true},
         ScaleParams{from, to, Divisor(across)}, queue);
}

const void* clearing_kernel() { return reinterpret_cast<const void*>(clear); }

void launch_clear(uint32_t* words, int64_t count, const Queue& queue) {
  if (count == 0) return;
  launch(clear, {.blocks = ceil_div(count, kThreads), .threads = kThreads, .starts_early = true},
         ClearParams{words, count}, queue);
}

void launch_fence(const Queue& queue) { launch(fence, {}, 0, queue); }

}  // namespace octad::cuda
