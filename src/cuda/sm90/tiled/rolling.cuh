// Quantizing the later activations inside the product, while the tensor cores work on the earlier ones.
//
// The kernel ahead quantizes only the head: the first blocks of terms of the first tiles' tokens. It also clears the
// counters. Here, the warps of one more warpgroup in each block claim the unfinished tokens one at a time, in order,
// and count each on its tile of tokens when it is written. Producers wait for a tile's count where the head ends. The
// quantizing warps wait for nothing, and any block's can do all the work, so there is no deadlock even if the GPU does
// not run every block at once.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda/ptx/counter.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octad::cuda::sm90 {

/// The blocks of a token that the kernel ahead has done.
__device__ __forceinline__ int head_blocks_of(const KernelParams& p, int token) {
  return token < p.rolling.head_tokens ? p.rolling.head_blocks : 0;
}

// A load waits about a microsecond behind the tiles', so a warp has 16 groups in flight.
template <DType kType>
__device__ __forceinline__ void quantize_token(const KernelParams& p, int token, int done) {
  constexpr int kTeams = 32 / kTeamLanes;
  constexpr int kGroupsPerTeam = TiledLayout::kRollingBlocks / kTeams;
  const auto* source = static_cast<const uint16_t*>(p.rolling.floats.data) + token * p.rolling.floats.row_stride;
  auto* codes = static_cast<uint8_t*>(p.a.values.data) + token * p.a.values.row_stride;
#pragma unroll 1
  for (; done < p.k_blocks; done += kTeams * kGroupsPerTeam) {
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

/// Called by whole warps. At least four groups of a row are left to do.
template <int kTokens>
__device__ __forceinline__ void quantize_later_tokens(const KernelParams& p) {
  const Matrix& floats = p.rolling.floats;
  const uint32_t first_token = p.rolling.head_blocks < p.k_blocks ? 0 : p.rolling.head_tokens;
  ptx::wait_for_previous_kernel();
  while (true) {
    uint32_t claimed = 0;
    if (lane_index() == 0) claimed = atomicAdd(p.rolling.counters, 1);
    const uint32_t token = first_token + __shfl_sync(~0U, claimed, 0);
    if (token >= floats.rows) return;
    const int done = head_blocks_of(p, static_cast<int>(token));
    if (ptx::elect_one())
      ptx::prefetch_bytes(floats.at<uint16_t>(token, done * kBlockSize), (p.k_blocks - done) * kBlockSize * 2);
    if (floats.dtype == DType::kFloat16) {
      quantize_token<DType::kFloat16>(p, static_cast<int>(token), done);
    } else {
      quantize_token<DType::kBFloat16>(p, static_cast<int>(token), done);
    }
    __syncwarp();
    if (lane_index() == 0) ptx::publish_one(p.rolling.counters + 1 + token / kTokens);
  }
}

/// Holds a producer back until the codes and scales that it asks for next are written.
template <int kTokens, bool kRolls>
class TokenGate {
 public:
  /// For the tile from `token` on.
  __device__ __forceinline__ TokenGate(const KernelParams& p, int token) : p_(p), token_(token) {
    if (!kRolls || token > p.token_scales.last_row || head_blocks_of(p, token) == p.k_blocks) return;
    closed_from_ = head_blocks_of(p, token) * kBlockSize;
  }

  /// Called once the kernel ahead has finished, with rising columns.
  __device__ __forceinline__ void pass(int col) {
    if (!kRolls || __builtin_expect(col < closed_from_, true)) return;
    closed_from_ = INT_MAX;
    ptx::await_count(p_.rolling.counters + 1 + token_ / kTokens, min(kTokens, p_.token_scales.last_row + 1 - token_));
  }

 private:
  const KernelParams& p_;
  int token_;
  int closed_from_ = INT_MAX;
};

}  // namespace octad::cuda::sm90
