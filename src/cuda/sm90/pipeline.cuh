// The ring of stages between a block's producers and its consumers.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/params.h"

namespace octad::cuda::sm90 {

/// The warp's index, in a form that the compiler knows to be the same in all its lanes.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// One thread's place in the ring. A stage's full barrier says that its loads have landed, and its empty barrier that
/// the consumers are done with it.
struct Ring {
  uint32_t barriers;
  int stages;
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ uint32_t full(int index) const { return barriers + 16 * index; }
  __device__ __forceinline__ uint32_t empty(int index) const { return full(index) + 8; }
  __device__ __forceinline__ uint32_t full() const { return full(stage); }
  __device__ __forceinline__ uint32_t empty() const { return empty(stage); }
  __device__ __forceinline__ uint32_t sum_barrier() const { return full(kMaxStages); }

  /// Called by one whole warp.
  __device__ __forceinline__ void init(int full_arrivals, int empty_arrivals) const {
    static_assert(kMaxStages <= 32);
    if (lane_index() < stages) {
      ptx::init_barrier(full(lane_index()), full_arrivals);
      ptx::init_barrier(empty(lane_index()), empty_arrivals);
    }
    if (lane_index() == 0) ptx::init_barrier(sum_barrier(), 1);
    ptx::fence_barrier_init();
    __syncwarp();
  }

  __device__ __forceinline__ void wait_until_full() const { ptx::wait(full(), parity); }
  __device__ __forceinline__ void wait_until_empty() const { ptx::wait(empty(), parity ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

/// The blocks of 128 terms that this thread block sums.
struct KRange {
  int rank;
  int first;
  int count;

  __device__ __forceinline__ explicit KRange(const KernelParams& p) : rank(p.splits == 1 ? 0 : ptx::rank_in_cluster()) {
    const int left_over = p.k_blocks - p.k_blocks_per_split * p.splits;
    first = rank * p.k_blocks_per_split + min(rank, left_over);
    count = p.k_blocks_per_split + (rank < left_over ? 1 : 0);
  }
};

}  // namespace octad::cuda::sm90
