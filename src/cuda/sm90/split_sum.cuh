// Adds up a tile whose K is split over the blocks of a cluster, always in the order of their ranks.
//
// The tile is dealt round the blocks in parcels of up to four neighbouring quads (wgmma.cuh) of one warp. Each block
// sends its part of a parcel straight from registers to the owner's shared memory, where a barrier counts the bytes;
// the owner adds the parts and writes the result. Nothing travels back, so a block may end as soon as it has its own.
// Without a split, the same path serves outputs that TMA cannot write.
//
// Little else runs by then, so each instruction here adds to the latency: a parcel shares one address calculation, and
// its loads and stores have no branch between them.
#pragma once

#include <cstdint>

#include "cuda/elements.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/final_scales.cuh"

namespace octad::cuda::sm90 {

/// A 16-byte store ties its registers to an aligned run, as wgmma does its own. In plain order each total would so
/// share a register bank with the partial sum that the main loop adds to it, and every such addition would take twice
/// as long.
__device__ __forceinline__ float4 swap_neighbours(float4 v) { return {v.y, v.x, v.w, v.z}; }

/// A warp's fragment has `kQuads` quads. Integer sums travel as the bits of floats, and are added as integers.
template <int kConsumerThreads, int kQuads, class Sum>
class SplitSum {
 public:
  static constexpr int kParcelQuads = kQuads % kMaxParcelQuads == 0 ? kMaxParcelQuads : kQuads % 2 == 0 ? 2 : 1;
  using Parcel = float4[kParcelQuads];

  /// Waits until all that will receive sums have finished with their rings, which become the `buffer`. The
  /// producers have ended by then, or soon will, and a cluster's barrier does not wait for threads that have ended.
  __device__ __forceinline__ SplitSum(const KernelParams& p, uint32_t buffer, uint32_t barrier, int rank, int fragments)
      : slots_(buffer + 16 * lane_index()),
        barrier_(barrier),
        splits_(p.splits),
        rank_(rank),
        inverse_(p.inverse_splits),
        owned_(divide(fragments * kFragmentParcels - rank + splits_ - 1)) {
    if (splits_ == 1) {
      ptx::sync_first_threads<kConsumerThreads>();
      return;
    }
    if (threadIdx.x == 0) ptx::arrive_expecting(barrier_, owned_ * (splits_ - 1) * kParcelBytes);
    ptx::meet_cluster();
  }

  __device__ __forceinline__ void contribute(int fragment, const Sum (&sums)[4 * kQuads]) const {
#pragma unroll
    for (int i = 0; i < kFragmentParcels; ++i) {
      const int parcel = fragment * kFragmentParcels + i;
      const int slot = divide(parcel);
      const int owner = parcel - slot * splits_;
      const uint32_t address = slots_ + (slot * splits_ + rank_) * kParcelBytes;
      const auto part = [&](int quad) {
        const int first = 4 * (i * kParcelQuads + quad);
        return swap_neighbours(bit_cast<float4>(Quad{sums[first], sums[first + 1], sums[first + 2], sums[first + 3]}));
      };
      if (owner == rank_) {
#pragma unroll
        for (int quad = 0; quad < kParcelQuads; ++quad) ptx::store(address + quad * kQuadBytes, part(quad));
      } else {
        const uint32_t target = ptx::address_in_block(address, owner);
        const uint32_t barrier = ptx::address_in_block(barrier_, owner);
#pragma unroll
        for (int quad = 0; quad < kParcelQuads; ++quad) ptx::send(target + quad * kQuadBytes, part(quad), barrier);
      }
    }
  }

  /// Calls `finish(fragment, first_quad, totals)`, with whole warps, for each parcel that this block owns.
  template <class Finish>
  __device__ __forceinline__ void collect(const Finish& finish) const {
    ptx::sync_first_threads<kConsumerThreads>();
    if (splits_ > 1) ptx::wait_for_cluster_data(barrier_, 0);
#pragma unroll 1
    for (int slot = warp_index(); slot < owned_; slot += kConsumerThreads / 32) {
      const uint32_t parts = slots_ + slot * splits_ * kParcelBytes;
      Parcel totals;
#pragma unroll
      for (int quad = 0; quad < kParcelQuads; ++quad) totals[quad] = ptx::load_float4(parts + quad * kQuadBytes);
#pragma unroll
      for (int rank = 1; rank < kMaxClusterBlocks; ++rank) {
        if (rank >= splits_) break;
#pragma unroll
        for (int quad = 0; quad < kParcelQuads; ++quad) {
          totals[quad] = add_sums(totals[quad], ptx::load_float4(parts + rank * kParcelBytes + quad * kQuadBytes));
        }
      }
#pragma unroll
      for (float4& total : totals) total = swap_neighbours(values_of(total));
      const uint32_t parcel = slot * splits_ + rank_;
      finish(static_cast<int>(parcel / kFragmentParcels), static_cast<int>(parcel % kFragmentParcels) * kParcelQuads,
             totals);
    }
  }

 private:
  using Quad = std::conditional_t<std::is_same_v<Sum, int>, int4, float4>;
  static constexpr int kFragmentParcels = kQuads / kParcelQuads;
  static constexpr int kParcelBytes = kParcelQuads * kQuadBytes;

  static __device__ __forceinline__ float4 add_sums(float4 left, float4 right) {
    const auto a = bit_cast<Quad>(left);
    const auto b = bit_cast<Quad>(right);
    return bit_cast<float4>(Quad{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w});
  }

  static __device__ __forceinline__ float4 values_of(float4 bits) {
    const auto q = bit_cast<Quad>(bits);
    return {static_cast<float>(q.x), static_cast<float>(q.y), static_cast<float>(q.z), static_cast<float>(q.w)};
  }

  // By `splits_`; exact below 8192.
  __device__ __forceinline__ int divide(int value) const { return static_cast<int>(value * inverse_ >> 16); }

  uint32_t slots_;
  uint32_t barrier_;
  int splits_;
  int rank_;
  uint32_t inverse_;
  int owned_;
};

/// Finishes a grid of pairs of sums, and stores it. Pair [i][j] belongs at `token + 8i` and `col + 8j`.
template <int kDown, int kAcross>
__device__ __forceinline__ void store_pairs(const KernelParams& p, const FinalScales& scales, int token, int col,
                                            float2 (&pairs)[kDown][kAcross]) {
  const Matrix& out = p.out;
  const auto for_each = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) visit(8 * i, 8 * j, pairs[i][j]);
    }
  };
  if (p.has_final_scales) {
    for_each([&](int down, int across, float2& pair) {
      const float token_scale = scales.of_token(token + down);
      const float2 row_scales = scales.of_rows(col + across);
      pair = {scales.apply(pair.x, row_scales.x, token_scale), scales.apply(pair.y, row_scales.y, token_scale)};
    });
  }
  if (p.bias.rows != 0) {
    for_each([&](int, int across, float2& pair) { pair = with_bias(pair, p.bias, col + across); });
  }
  if (!p.has_tma_output) {
    return for_each([&](int down, int across, float2 pair) { store_pair(out, token + down, col + across, pair); });
  }
  uint16_t* corner = static_cast<uint16_t*>(out.data) + token * out.row_stride + col;
  const int tokens_left = static_cast<int>(out.rows) - token;
  const int cols_left = static_cast<int>(out.cols) - col;
  for_each([&](int down, int across, float2 pair) {
    ptx::store_global_if(down < tokens_left && across < cols_left, corner + down * out.row_stride + across,
                         narrow_pair(out.dtype, pair));
  });
}

/// For sums whose columns are tokens.
/// A lane has two tokens of two rows. It trades with the lane of the neighbouring row, to store two rows of one token.
template <int kQuads>
__device__ __forceinline__ void store_transposed(const KernelParams& p, const FinalScales& scales, int first_token,
                                                 int first_row, const float4 (&quads)[kQuads]) {
  const bool is_odd_row = lane_index() / 4 % 2 != 0;
  const auto trade = [&](float first, float second) {
    const float other = __shfl_xor_sync(~0U, is_odd_row ? first : second, 4);
    return is_odd_row ? float2{other, second} : float2{first, other};
  };
  float2 pairs[kQuads][2];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    pairs[i][0] = trade(quads[i].x, quads[i].y);
    pairs[i][1] = trade(quads[i].z, quads[i].w);
  }
  store_pairs(p, scales, first_token + lane_index() % 4 * 2 + (is_odd_row ? 1 : 0), first_row + lane_index() / 8 * 2,
              pairs);
}

}  // namespace octad::cuda::sm90
