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

// A load waits about a microsecond behind the tiles', so a warp has 16 groups in flight.
template <DType kType>
__device__ __forceinline__ void quantize_token(const KernelParams& p, int token) {
  constexpr int kTeams = 32 / kTeamLanes;
  constexpr int kGroupsPerTeam = 4;
  const auto* source = static_cast<const uint16_t*>(p.rolling.floats.data) + token * p.rolling.floats.row_stride;
  auto* codes = static_cast<uint8_t*>(p.a.values.data) + token * p.a.values.row_stride;
#pragma unroll 1
  for (int done = 0; done < p.k_blocks; done += kTeams * kGroupsPerTeam) {
    // A team that would pass the row's end does its last groups, some of them again.
    const int first = min(done + lane_index() / kTeamLanes * kGroupsPerTeam, p.k_blocks - kGroupsPerTeam);
    Piece<kType> pieces[kGroupsPerTeam][kHalves];
#pragma unroll
    for (int i = 0; i < kGroupsPerTeam * kHalves; ++i) {
      const uint16_t* piece = source + (first + i / kHalves) * kBlockSize + piece_column(i % kHalves);
      pieces[i / kHalves][i % kHalves] = bit_cast<Piece<kType>>(__ldcs(reinterpret_cast<const uint4*>(piece)));
    }
    const TeamScales<kGroupsPerTeam> scales(pieces);
    if (scales.writes_scale()) *p.a.scales.at<float>(token, first + scales.own_group()) = scales.own_scale();
#pragma unroll
    for (int i = 0; i < kGroupsPerTeam * kHalves; ++i) {
      *reinterpret_cast<uint2*>(codes + (first + i / kHalves) * kBlockSize + piece_column(i % kHalves)) =
          bit_cast<uint2>(encode(pieces[i / kHalves][i % kHalves], scales.inverse(i / kHalves)));
    }
  }
}

/// Called by whole warps. A row has at least four groups.
template <int kTokens>
__device__ __forceinline__ void quantize_later_tokens(const KernelParams& p) {
  const Matrix& floats = p.rolling.floats;
  ptx::wait_for_previous_kernel();
  while (true) {
    uint32_t claimed = 0;
    if (lane_index() == 0) claimed = atomicAdd(p.rolling.counters, 1);
    const uint32_t token = p.rolling.first_token + __shfl_sync(~0U, claimed, 0);
    if (token >= floats.rows) return;
    if (ptx::elect_one()) ptx::prefetch_bytes(floats.at<uint16_t>(token, 0), p.k_blocks * kBlockSize * 2);
    if (floats.dtype == DType::kFloat16) {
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
