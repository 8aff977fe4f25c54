// Reductions over a team of neighbouring threads: a power of two of them up to a warp, or the whole block.
//
// Every thread of the block calls them, and gets its team's result. A barrier must lie between two calls of the same
// one.
#pragma once

#include <cstdint>

#include "cuda/quantize/plan.h"

namespace octad::cuda {

/// A thread's place in its team.
__device__ __forceinline__ uint32_t lane_in_team(int lanes) {
  return lanes > kWarpLanes ? threadIdx.x : threadIdx.x & (lanes - 1);
}

/// Gives lane `i` of each warp what warp `i` has, or 0 if there is no such warp.
template <class T>
__device__ __forceinline__ T from_each_warp(T value) {
  __shared__ T values[kWarpLanes];
  const uint32_t lane = threadIdx.x % kWarpLanes;
  if (lane == 0) values[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return lane * kWarpLanes < blockDim.x ? values[lane] : T{};
}

/// With a `first_distance`, only lanes that lie a multiple of it apart are compared.
__device__ __forceinline__ uint32_t team_max(uint32_t value, int lanes, int first_distance = 1) {
  if (lanes > kWarpLanes) return __reduce_max_sync(~0U, from_each_warp(__reduce_max_sync(~0U, value)));
#pragma unroll
  for (int distance = first_distance; distance < kWarpLanes; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

/// Four maxima at once, for teams of four lanes up to a warp. A lane gets the one whose index is its own, modulo four.
__device__ __forceinline__ uint32_t team_max_of_each(const uint32_t (&values)[4], int lanes) {
  const auto keep_one = [](uint32_t first, uint32_t second, int distance) {
    const bool keeps_second = (threadIdx.x & distance) != 0;
    return max(keeps_second ? second : first, __shfl_xor_sync(~0U, keeps_second ? first : second, distance));
  };
  __builtin_assume(lanes <= kWarpLanes);
  return team_max(keep_one(keep_one(values[0], values[1], 1), keep_one(values[2], values[3], 1), 2), lanes, 4);
}

/// The order of the sum depends on `lanes` alone.
__device__ __forceinline__ float team_sum(float value, int lanes) {
  const auto within_warp = [lanes](float sum) {
#pragma unroll
    for (int distance = 1; distance < kWarpLanes; distance *= 2) {
      if (distance < lanes) sum += __shfl_xor_sync(~0U, sum, distance);
    }
    return sum;
  };
  value = within_warp(value);
  return lanes > kWarpLanes ? within_warp(from_each_warp(value)) : value;
}

}  // namespace octad::cuda
