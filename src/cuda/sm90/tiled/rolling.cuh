// Quantizing the later tokens inside the product, while the tensor cores work on the earlier ones.
//
// The kernel ahead quantizes only the tokens of the first tiles, and clears the counters. Here, the warps of one more
// warpgroup in each block claim the other tokens one at a time, in order, and count each on its tile of tokens when it
// is written. Producers wait for a tile's count. The quantizing warps wait for nothing, and any block's can do all the
// work, so there is no deadlock even if the GPU does not run every block at once.
#pragma once

#include <cstdint>

#include "cuda/ptx/counter.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octad::cuda::sm90 {

template <DType kType>
__device__ __forceinline__ void quantize_token(const KernelParams& p, int token) {
  constexpr int kTeams = 32 / kTeamLanes;
  const Matrix& floats = p.rolling.floats;
  const ScaledMatrix& out = p.a;
  const uint16_t* source = static_cast<const uint16_t*>(floats.data) + token * floats.row_stride;
  uint8_t* codes = static_cast<uint8_t*>(out.values.data) + token * out.values.row_stride;
  if (ptx::elect_one()) ptx::prefetch_bytes(source, p.k_blocks * kBlockSize * 2);
#pragma unroll 1
  for (int first = 0; first < p.k_blocks; first += kTeams) {
    // A team beyond the row's end repeats its last group.
    const int group = min(first + lane_index() / kTeamLanes, p.k_blocks - 1);
    Piece<kType> pieces[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      pieces[half] = bit_cast<Piece<kType>>(
          __ldcs(reinterpret_cast<const uint4*>(source + group * kBlockSize + piece_column(half))));
    }
    const float scale = e4m3_block_scale(team_amax_bits(pieces));
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      *reinterpret_cast<uint2*>(codes + group * kBlockSize + piece_column(half)) =
          bit_cast<uint2>(encode(pieces[half], 1.0f / scale));
    }
    if (lane_index() % kTeamLanes == 0) *out.scales.at<float>(token, group) = scale;
  }
}

/// Called by whole warps.
template <int kTokens>
__device__ __forceinline__ void quantize_later_tokens(const KernelParams& p) {
  ptx::wait_for_previous_kernel();
  while (true) {
    uint32_t claimed = 0;
    if (lane_index() == 0) claimed = atomicAdd(p.rolling.counters, 1);
    const uint32_t token = p.rolling.first_token + __shfl_sync(~0U, claimed, 0);
    if (token >= p.out.rows) return;
    if (p.rolling.floats.dtype == DType::kFloat16) {
      quantize_token<DType::kFloat16>(p, static_cast<int>(token));
    } else {
      quantize_token<DType::kBFloat16>(p, static_cast<int>(token));
    }
    __syncwarp();
    if (lane_index() == 0) ptx::publish_one(p.rolling.counters + 1 + token / kTokens);
  }
}

/// Returns once the codes and scales of the tile from `token` on may be read.
template <int kTokens, bool kRolls>
__device__ __forceinline__ void wait_for_tokens(const KernelParams& p, int token) {
  ptx::wait_for_previous_kernel();
  if constexpr (kRolls) {
    const int count = min(kTokens, static_cast<int>(p.out.rows) - token);
    if (token >= p.rolling.first_token && count > 0) ptx::await_count(p.rolling.counters + 1 + token / kTokens, count);
  }
}

}  // namespace octad::cuda::sm90
