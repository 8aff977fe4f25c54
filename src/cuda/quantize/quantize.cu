// Floats to E4M3 codes and scales, in one pass: each element is read once, into the registers of a team (group.cuh).
//
// For 1x128 blocks, teams take the groups of the matrix in row-major order. For 128x128 blocks, a block of threads
// takes one of them, four rows to a team.
#include "cuda/alignment.h"
#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/quantize/kernels.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTeams = kThreads / kTeamLanes;

struct QuantizeParams {
  Matrix x;
  ScaledMatrix out;
  Counters counters;
  bool x_aligned;
  bool codes_aligned;
};

template <DType kType>
__device__ __forceinline__ void load_group(Piece<kType> (&pieces)[kHalves], const QuantizeParams& p, int64_t row,
                                           int64_t group) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    pieces[half] = Piece<kType>::load(p.x, row, group * kBlockSize + piece_column(half), p.x_aligned);
  }
}

template <DType kType>
__device__ __forceinline__ void store_group(const Piece<kType> (&pieces)[kHalves], float scale, const QuantizeParams& p,
                                            int64_t row, int64_t group) {
  const float inverse_scale = 1.0f / scale;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    encode(pieces[half], inverse_scale)
        .store(p.out.values, row, group * kBlockSize + piece_column(half), p.codes_aligned);
  }
}

template <DType kType>
__global__ void __maxnreg__(kType == DType::kFloat32 ? 40 : 32)
    quantize_rows(const __grid_constant__ QuantizeParams p) {
  ptx::allow_next_kernel();
  const int64_t index = int64_t{blockIdx.x} * kTeams +
                        threadIdx.x / kTeamLanes;
  const int64_t row = index / p.out.scales.cols;
  const int64_t group = index - row * p.out.scales.cols;
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < p.counters.count; i += kThreads)
      p.counters.data[i] = 0;
  }
  Piece<kType> pieces[kHalves];
  load_group(pieces, p, row, group);
  const float scale = e4m3_block_scale(team_amax_bits(pieces));
  store_group(pieces, scale, p, row, group);
  if (threadIdx.x % kTeamLanes == 0 && row < p.x.rows) *p.out.scales.at<float>(row, group) = scale;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) quantize_squares(const __grid_constant__ QuantizeParams p) {
  constexpr int kRowsPerTeam = kBlockSize / kTeams;
  __shared__ uint32_t warp_amax[kThreads / 32];
  const int64_t block_row = blockIdx.x / p.out.scales.cols;
  const int64_t group = blockIdx.x % p.out.scales.cols;
  const int64_t first_row = block_row * kBlockSize + threadIdx.x / kTeamLanes;
  ptx::wait_for_previous_kernel();

  Piece<kType> pieces[kRowsPerTeam][kHalves];
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) load_group(pieces[i], p, first_row + i * kTeams, group);
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) amax = max(amax, team_amax_bits(pieces[i]));
  amax = __reduce_max_sync(~0U, amax);
  if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
  __syncthreads();
  const float scale = e4m3_block_scale(__reduce_max_sync(~0U, warp_amax[threadIdx.x % (kThreads / 32)]));
#pragma unroll
  for (int i = 0; i < kRowsPerTeam; ++i) store_group(pieces[i], scale, p, first_row + i * kTeams, group);
  if (threadIdx.x == 0) *p.out.scales.at<float>(block_row, group) = scale;
}

template <DType kType>
void launch_for(const Matrix& x, const ScaledMatrix& out, const Counters& counters, const Queue& queue) {
  const QuantizeParams params{x, out, counters, has_aligned_rows(x, Piece<kType>::kAlignmentBytes),
                              has_aligned_rows(out.values, CodePiece::kAlignmentBytes)};
  const int64_t scales = out.scales.rows * out.scales.cols;
  const bool by_rows = out.block_rows == 1;
  launch(by_rows ? quantize_rows<kType> : quantize_squares<kType>,
         {.blocks = by_rows ? ceil_div(scales, kTeams) : scales, .threads = kThreads, .starts_early = true}, params,
         queue);
}

}  // namespace

void launch_quantize(const Matrix& x, const ScaledMatrix& out, const Counters& counters, const Queue& queue) {
  switch (x.dtype) {
    case DType::kFloat32: return launch_for<DType::kFloat32>(x, out, counters, queue);
    case DType::kFloat16: return launch_for<DType::kFloat16>(x, out, counters, queue);
    default: return launch_for<DType::kBFloat16>(x, out, counters, queue);
  }
}

}  // namespace octad::cuda
