// Quantizing 128 neighbouring elements in the registers of a team of 8 lanes.
//
// Lane l of a team holds elements 8l to 8l + 7 of each half, so that each load of the team is one contiguous run.
#pragma once

#include <cstdint>

#include "cuda/piece.cuh"
#include "cuda/quantize/codes.cuh"
#include "formats/block_scale.h"

namespace octad::cuda {

constexpr int kTeamLanes = 8;
constexpr int kHalves = 2;
static_assert(kTeamLanes * kHalves * kPieceElements == kBlockSize);

/// The column, within the group, of this lane's piece of a half.
__device__ __forceinline__ int piece_column(int half) {
  return (half * kTeamLanes + static_cast<int>(threadIdx.x % kTeamLanes)) * kPieceElements;
}

/// The largest magnitude in the group, as float32 bits; a NaN wins. The whole warp must call it.
template <DType kType>
__device__ __forceinline__ uint32_t team_amax_bits(const Piece<kType> (&pieces)[kHalves]) {
  uint32_t amax = amax_bits_of<kHalves>(pieces);
#pragma unroll
  for (int distance = kTeamLanes / 2; distance > 0; distance /= 2)
    amax = max(amax, __shfl_xor_sync(~0U, amax, distance));
  return amax;
}

/// The scales of a team's `kGroups` groups. The divisions cost as much as all the rest, so each lane does them for one
/// group only. The whole warp must make it, and call `inverse`.
template <int kGroups>
class TeamScales {
 public:
  template <DType kType>
  __device__ __forceinline__ explicit TeamScales(const Piece<kType> (&groups)[kGroups][kHalves]) {
    uint32_t amax = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t found = team_amax_bits(groups[group]);
      if (group == own_group()) amax = found;
    }
    scale_ = e4m3_block_scale(amax);
    inverse_ = 1.0f / scale_;
  }

  static __device__ __forceinline__ int own_group() { return static_cast<int>(threadIdx.x % kGroups); }
  /// True in one of the lanes that have each group's scale.
  static __device__ __forceinline__ bool writes_scale() { return threadIdx.x % kTeamLanes < kGroups; }

  __device__ __forceinline__ float own_scale() const { return scale_; }
  __device__ __forceinline__ float inverse(int group) const {
    return kGroups == 1 ? inverse_ : __shfl_sync(~0U, inverse_, group, kTeamLanes);
  }

 private:
  float scale_;
  float inverse_;
};

template <DType kType>
__device__ __forceinline__ CodePiece encode(const Piece<kType>& piece, float inverse_scale) {
  return e4m3_codes(times(piece, inverse_scale));
}

}  // namespace octad::cuda
