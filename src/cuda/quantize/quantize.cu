// Floats to E4M3 codes and scales, in one pass: each element is read once, into the registers of a team (group.cuh).
//
// For 1x128 blocks, a warp takes four neighbouring groups of a row. For 128x128 blocks, a block of
// threads takes one of them, four rows to a team.
#include "cuda/alignment.h"
#include "cuda/divisor.h"
#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/quantize/kernels.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kTeamsPerWarp = kTeams / kWarps;
// About as many blocks as a GPU holds at once: later ones have nothing to wait for.
constexpr int kEarlyBlocks = 1024;

struct QuantizeParams {
  Matrix x;
  ScaledMatrix out;
  Counters counters;
  Divisor blocks_across;
  bool x_aligned;
  bool codes_aligned;
};

// With `kIsWhole`, the group lies inside the matrices and their rows are aligned.
template <bool kIsWhole, DType kType>
__device__ __forceinline__ void load_group(Piece<kType> (&pieces)[kHalves], const QuantizeParams& p, int row,
                                           int group) {
  const auto* start =
      static_cast<const typename Piece<kType>::Bits*>(p.x.data) + row * p.x.row_stride + group * kBlockSize;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    pieces[half] = kIsWhole ? Piece<kType>::load_aligned(start + piece_column(half))
                            : Piece<kType>::load(p.x, row, group * kBlockSize + piece_column(half), p.x_aligned);
  }
}

template <bool kIsWhole, DType kType>
__device__ __forceinline__ void store_group(const Piece<kType> (&pieces)[kHalves], float inverse_scale,
                                            const QuantizeParams& p, int row, int group) {
  uint8_t* start = static_cast<uint8_t*>(p.out.values.data) + row * p.out.values.row_stride + group * kBlockSize;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const CodePiece codes = encode(pieces[half], inverse_scale);
    if constexpr (kIsWhole) {
      *reinterpret_cast<uint2*>(start + piece_column(half)) = bit_cast<uint2>(codes);
    } else {
      codes.store(p.out.values, row, group * kBlockSize + piece_column(half), p.codes_aligned);
    }
  }
}

// A team beyond the last group of a row does that one again, and writes the same bits.
template <DType kType, bool kIsWhole>
__global__ void __launch_bounds__(kThreads) quantize_rows(const __grid_constant__ QuantizeParams p) {
  ptx::allow_next_kernel();
  const auto [down, across] = p.blocks_across.divide(blockIdx.x);
  const int row = static_cast<int>(down * kWarps + threadIdx.x / 32);
  const int group = min(static_cast<int>(across * kTeamsPerWarp + threadIdx.x / kTeamLanes % kTeamsPerWarp),
                        static_cast<int>(p.out.scales.cols) - 1);
  // An input that has left L2 since it was written, as one that several layers share may have, returns meanwhile.
  if (kIsWhole && blockIdx.x < kEarlyBlocks && row < p.x.rows && threadIdx.x % 4 == 0) {
    ptx::prefetch_line(p.x.at<typename Piece<kType>::Bits>(row, group * kBlockSize + threadIdx.x % kTeamLanes * 16));
  }
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < p.counters.count; i += kThreads) p.counters.data[i] = 0;
  }
  if (row >= p.x.rows) return;

  Piece<kType> pieces[kHalves];
  load_group<kIsWhole>(pieces, p, row, group);
  const float scale = e4m3_block_scale(team_amax_bits(pieces));
  store_group<kIsWhole>(pieces, 1.0f / scale, p, row, group);
  if (threadIdx.x % kTeamLanes == 0) *p.out.scales.at<float>(row, group) = scale;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) quantize_squares(const __grid_constant__ QuantizeParams p) {
  constexpr int kRowsPerTeam = kBlockSize / kTeams;
  __shared__ uint32_t warp_amax[kWarps];
  const auto [down, across] = p.blocks_across.divide(blockIdx.x);
  const int group = static_cast<int>(across);
  const int first_row = static_cast<int>(down * kBlockSize + threadIdx.x / kTeamLanes);
  ptx::wait_for_previous_kernel();

  Piece<kType> pieces[kRowsPerTeam][kHalves];
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) load_group<false>(pieces[i], p, first_row + i * kTeams, group);
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) amax = max(amax, team_amax_bits(pieces[i]));
  amax = __reduce_max_sync(~0U, amax);
  if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
  __syncthreads();
  const float scale = e4m3_block_scale(__reduce_max_sync(~0U, warp_amax[threadIdx.x % kWarps]));
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) store_group<false>(pieces[i], 1.0f / scale, p, first_row + i * kTeams, group);
  if (threadIdx.x == 0) *p.out.scales.at<float>(down, group) = scale;
}

template <DType kType>
void launch_for(const Matrix& x, const ScaledMatrix& out, const Counters& counters, const Queue& queue) {
  const bool x_aligned = has_aligned_rows(x, Piece<kType>::kAlignmentBytes);
  const bool codes_aligned = has_aligned_rows(out.values, CodePiece::kAlignmentBytes);
  const auto run = [&](auto kernel, int block_rows, int block_groups) {
    const int64_t across = ceil_div(out.scales.cols, block_groups);
    launch(kernel, {.blocks = ceil_div(x.rows, block_rows) * across, .threads = kThreads, .starts_early = true},
           QuantizeParams{x, out, counters, Divisor(across), x_aligned, codes_aligned}, queue);
  };
  if (out.block_rows != 1) return run(quantize_squares<kType>, kBlockSize, 1);
  const bool is_whole = x_aligned && codes_aligned && x.cols % kBlockSize == 0;
  run(is_whole ? quantize_rows<kType, true> : quantize_rows<kType, false>, kWarps, kTeamsPerWarp);
}

}  // namespace

void prepare_quantizer_for_products() {
  for (const auto kernel : {quantize_rows<DType::kFloat16, true>, quantize_rows<DType::kBFloat16, true>}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "load the quantizer");
  }
}

void launch_quantize(const Quantization& quantization, void* /*workspace*/, const Counters& counters,
                     const Queue& queue) {
  const Matrix& x = quantization.source.x;
  const ScaleGrid& grid = quantization.out.scales;
  const ScaledMatrix out{quantization.out.codes,
                         {grid.data, grid.dtype, grid.rows, grid.cols, grid.row_stride, grid.col_stride},
                         quantization.out.block_rows};
  switch (x.dtype) {
    case DType::kFloat32: return launch_for<DType::kFloat32>(x, out, counters, queue);
    case DType::kFloat16: return launch_for<DType::kFloat16>(x, out, counters, queue);
    default: return launch_for<DType::kBFloat16>(x, out, counters, queue);
  }
}

}  // namespace octad::cuda
