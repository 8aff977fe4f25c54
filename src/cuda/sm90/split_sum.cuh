// Adds up a tile whose K is split over the blocks of a cluster, always in the order of their ranks.
//
// The tile's quads (wgmma.cuh) are dealt round the blocks. Each block sends its part of a quad straight from registers
// to the owner's shared memory, where a barrier counts the bytes; the owner adds the parts and writes the result.
// Nothing travels back, so a block may end as soon as it has its own. Without a split, the same path serves outputs
// that TMA cannot write.
#pragma once

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octad::cuda::sm90 {

template <int kConsumerThreads>
class SplitSum {
 public:
  /// `buffer` is the ring, which is free by then; it holds `sum_buffer_bytes`.
  __device__ __forceinline__ SplitSum(const KernelParams& p, uint32_t buffer, uint32_t barrier, int rank)
      : slots_(buffer + 16 * lane_index()),
        barrier_(barrier),
        splits_(p.splits),
        rank_(rank),
        inverse_(p.inverse_splits) {}

  /// Every thread of a block that only loads calls this in place of `begin`.
  static __device__ __forceinline__ void pass(int splits) {
    if (splits > 1) ptx::meet_cluster();
  }

  /// Waits until all that will receive sums have finished with their rings.
  __device__ __forceinline__ void begin(int quads) {
    owned_ = divide(quads - rank_ + splits_ - 1);
    if (splits_ == 1) return ptx::sync_first_threads<kConsumerThreads>();
    if (threadIdx.x == 0) ptx::arrive_expecting(barrier_, owned_ * (splits_ - 1) * kQuadBytes);
    ptx::meet_cluster();
  }

  /// Hands over a warp's fragment. Its quads are numbered on from those of the fragments before.
  template <int kRegisters>
  __device__ __forceinline__ void contribute(int fragment, const float (&sums)[kRegisters]) const {
#pragma unroll
    for (int i = 0; i < kRegisters; i += 4) {
      const int quad = fragment * (kRegisters / 4) + i / 4;
      const int slot = divide(quad);
      const int owner = quad - slot * splits_;
      const uint32_t address = slots_ + (slot * splits_ + rank_) * kQuadBytes;
      const float4 part{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      if (owner == rank_) {
        ptx::store(address, part);
      } else {
        ptx::send(ptx::address_in_block(address, owner), part, ptx::address_in_block(barrier_, owner));
      }
    }
  }

  /// Calls `finish(quad, total)`, with whole warps, for each quad that this block owns.
  template <class Finish>
  __device__ __forceinline__ void collect(const Finish& finish) const {
    ptx::sync_first_threads<kConsumerThreads>();
    if (splits_ > 1) ptx::wait_for_cluster_data(barrier_, 0);
#pragma unroll 1
    for (int slot = warp_index(); slot < owned_; slot += kConsumerThreads / 32) {
      const uint32_t parts = slots_ + slot * splits_ * kQuadBytes;
      float4 total = ptx::load_float4(parts);
#pragma unroll
      for (int rank = 1; rank < kMaxClusterBlocks; ++rank) {
        if (rank < splits_) total = add(total, ptx::load_float4(parts + rank * kQuadBytes));
      }
      finish(slot * splits_ + rank_, total);
    }
  }

 private:
  // By `splits_`; exact below 8192.
  __device__ __forceinline__ int divide(int value) const { return static_cast<int>(value * inverse_ >> 16); }

  uint32_t slots_;
  uint32_t barrier_;
  int splits_;
  int rank_;
  uint32_t inverse_;
  int owned_ = 0;
};

/// Finishes a quad that `collect` gave. Only a few warps are left by then, so every instruction adds to the latency,
/// and the usual output gets a short path.
__device__ __forceinline__ void store_pairs(const KernelParams& p, int2 upper_at, int2 lower_at, float4 sums) {
  const Matrix& out = p.product.out;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto [token, col] = i == 0 ? upper_at : lower_at;
    const float2 pair = with_bias(i == 0 ? float2{sums.x, sums.y} : float2{sums.z, sums.w}, p.product.bias, col);
    if (!p.has_tma_output) {
      store_pair(out, token, col, pair);
    } else if (token < static_cast<int>(out.rows) && col < static_cast<int>(out.cols)) {
      *reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(out.data) + token * out.row_stride + col) =
          narrow_pair(out.dtype, pair);
    }
  }
}

}  // namespace octad::cuda::sm90
