// The quantizer for e4m3:1x128 under the default rule, with whole groups and aligned rows. The Hopper product waits for
// it in every layer, so nothing here is left to run time. A warp takes four neighbouring groups of a row (group.cuh).
#include "cuda/divisor.h"
#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/quantize/launches.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kTeamsPerWarp = kWarpLanes / kTeamLanes;
// About as many blocks as a GPU holds at once: later ones have nothing to wait for.
constexpr int kEarlyBlocks = 1024;

struct PlainParams {
  Matrix x;
  Matrix codes;
  Matrix scales;
  Counters counters;
  Divisor blocks_across;
};

// A team beyond the last group of a row does that one again, and writes the same bits.
template <DType kType>
__global__ void __launch_bounds__(kThreads) quantize_plain(const __grid_constant__ PlainParams p) {
  ptx::allow_next_kernel();
  const auto [down, across] = p.blocks_across.divide(blockIdx.x);
  const int row = static_cast<int>(down * kWarps + threadIdx.x / kWarpLanes);
  const int group = min(static_cast<int>(across * kTeamsPerWarp + threadIdx.x / kTeamLanes % kTeamsPerWarp),
                        static_cast<int>(p.scales.cols) - 1);
  const auto* source =
      static_cast<const typename Piece<kType>::Bits*>(p.x.data) + row * p.x.row_stride + group * kBlockSize;
  // An input that has left L2 since it was written, as one that several layers share may have, returns meanwhile.
  if (blockIdx.x < kEarlyBlocks && row < p.x.rows && threadIdx.x % 4 == 0) {
    ptx::prefetch_line(source + threadIdx.x % kTeamLanes * 16);
  }
  ptx::wait_for_previous_kernel();
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < p.counters.count; i += kThreads) p.counters.data[i] = 0;
  }
  if (row >= p.x.rows) return;

  Piece<kType> pieces[kHalves];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) pieces[half] = Piece<kType>::load_aligned(source + piece_column(half));
  const float scale = e4m3_block_scale(team_amax_bits(pieces));
  const float inverse = 1.0f / scale;
  uint8_t* target = static_cast<uint8_t*>(p.codes.data) + row * p.codes.row_stride + group * kBlockSize;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) store_aligned(encode(pieces[half], inverse), target + piece_column(half));
  if (threadIdx.x % kTeamLanes == 0) *p.scales.at<float>(row, group) = scale;
}

auto kernel_for(DType dtype) {
  return for_float_type(dtype, [](auto type) { return &quantize_plain<type.value>; });
}

}  // namespace

const void* plain_kernel(DType dtype) { return reinterpret_cast<const void*>(kernel_for(dtype)); }

void launch_plain(const Matrix& x, const Matrix& codes, const Matrix& scales, const Counters& counters,
                  const Queue& queue) {
  const int64_t across = ceil_div(scales.cols, kTeamsPerWarp);
  launch(kernel_for(x.dtype), {.blocks = ceil_div(x.rows, kWarps) * across, .threads = kThreads, .starts_early = true},
         PlainParams{x, codes, scales, counters, Divisor(across)}, queue);
}

}  // namespace octad::cuda
