// The weight-only kernel's way with MXFP8 weights that are not packed.
//
// TMA brings their codes as swizzled rows of 128, and lane 4g + t takes all 32 codes of block t in rows g and g + 8.
// The kernel ahead has put the tokens' terms in that order, and each stage's scales together (mx_staging.h). The ring
// of those scales follows that of the codes.
#pragma once

#include <cstdint>

#include "cuda/sm90/stream.cuh"
#include "cuda/sm90/weight_only/multiplier.cuh"
#include "cuda/sm90/weight_only/mx_staging.h"

namespace octad::cuda::sm90 {

__device__ __forceinline__ const CUtensorMap& mx_weight_map(const KernelParams& p, int first_row) {
  return first_row + p.rows > static_cast<int>(p.out.cols) ? p.weight_maps.last : p.weight_maps.whole;
}

/// The kernel ahead may be writing the weights, so until it has ended they only go to L2.
__device__ __forceinline__ void prefetch_mx_weights(const KernelParams& p, int first_row, const KRange& range) {
#pragma unroll 1
  for (int i = 0; i < min(p.stages_in_flight, range.count); ++i) {
    ptx::prefetch_box(mx_weight_map(p, first_row), first_row, (range.first + i) * kBlockSize);
  }
}

/// Called by one thread.
__device__ __forceinline__ void stream_mx(const KernelParams& p, uint32_t weights, int first_row, const KRange& range,
                                          Ring& ring) {
  // Its rows are counted as bytes.
  const Slab slab{first_row, p.rows, weights, p.rows * kBlockSize, 1};
  const int rows = slab.rows_within(static_cast<int>(p.out.cols));
  const int scale_bytes = round_up(rows * kMxStageScales, 16);
  const CUtensorMap& map = mx_weight_map(p, first_row);
  const uint32_t scale_ring = weights + p.stages * slab.stage_bytes;
  const uint8_t* scales = p.packed_weights + (int64_t{range.first} * p.padded_rows + first_row) * kMxStageScales;
  const uint64_t policy = ptx::cache_policy(p.reads_weights_once);
  int col = range.first * kBlockSize;
  prefetch_mx_weights(p, first_row, range);
  ptx::wait_for_previous_kernel();
  fill_stages<false>(p, slab, rows * kBlockSize + scale_bytes, range.count, ring, [&](ptx::Destination to) {
    ptx::load_box<false>(to, map, first_row, col, policy);
    ptx::load_bytes<false>({scale_ring + ring.stage * p.rows * kMxStageScales, to.barrier}, scales, scale_bytes,
                           policy);
    col += kBlockSize;
    scales += int64_t{p.padded_rows} * kMxStageScales;
  });
}

/// As `DecodingMultiplier`.
template <class S>
class MxMultiplier {
 public:
  /// Of the upper row, and of the lower one.
  using Chunk = uint4[2];

  __device__ __forceinline__ MxMultiplier(const KernelParams& p, const uint8_t* shared, const WeightOnlyLayout& layout,
                                          const TileOrigin& origin)
      : p_(p),
        origin_(origin),
        tokens_(ptx::tile_handle(ptx::shared_address(shared))),
        weights_(shared + layout.weights_offset()) {}

  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) {
    const auto factor = [](const ScaleSource& source, int row) {
      return *reinterpret_cast<const float*>(source.at(row, 0));
    };
    // Each lane fetches a few tokens' factors for the whole warp.
    float token_factors[ceil_div(S::kTokens, 32)];
    float row_factors[S::kStrips][2];
#pragma unroll
    for (int i = 0; i * 32 < S::kTokens; ++i)
      token_factors[i] = factor(p_.final_token_scales, origin_.token + 32 * i + lane_index());
#pragma unroll
    for (int i = 0; i < 2 * S::kStrips; ++i) {
      row_factors[i / 2][i % 2] = factor(p_.final_weight_scales, origin_.row + own_row(i / 2) + i % 2 * 8);
    }

    multiply_stages<S>(*this, sums, tokens_, count, ring);

#pragma unroll
    for (int i = 0; i < 2 * S::kStrips; ++i) {
      const uint32_t lanes = __ballot_sync(~0U, (carries_[i / 2][i % 2] & 0x80808080) != 0);
      if ((lanes >> (lane_index() & -4) & 0xf) != 0) row_factors[i / 2][i % 2] = NAN;
    }
#pragma unroll
    for (int i = 0; i < S::kTokens / 4; ++i) {
      const float token_factor = __shfl_sync(~0U, token_factors[i / 8], i / 2 % 4 * 8 + lane_index() % 4 * 2 + i % 2);
#pragma unroll
      for (int j = 0; j < 2 * S::kStrips; ++j) {
        float& sum = sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
        sum = __fmul_rn(sum, token_factor * row_factors[j / 2][j % 2]);
      }
    }
  }

  __device__ __forceinline__ void read_codes(Chunk& chunk, int stage, int strip, int half) const {
    const uint8_t* codes = weights_ + stage * p_.rows * kBlockSize +
                           gpu_tiles::swizzled_offset(own_row(strip), lane_index() % 4 * kMxBlockCols + half * 16);
#pragma unroll
    for (int i = 0; i < 2; ++i) chunk[i] = *reinterpret_cast<const uint4*>(codes + i * 8 * kBlockSize);
  }

  __device__ __forceinline__ void read_scales(int stage, int strip) {
    const uint8_t* scales = weights_ + p_.stages * p_.rows * kBlockSize +
                            (stage * p_.rows + own_row(strip)) * kMxStageScales + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      scales_[strip][i] = bit_cast<__nv_bfloat162>(scales[i * 8 * kMxStageScales] * 0x00800080U);
  }

  __device__ __forceinline__ void decode(uint4 (&operands)[kChunkSteps], const Chunk& chunk, int strip, int /*half*/) {
    uint32_t words[2][kChunkSteps];
    memcpy(words, chunk, sizeof words);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      uint32_t registers[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The value over 2^120, then over 256.
        const uint32_t tiny = spread_bytes({words[i % 2][step], 0}, i / 2) << 4 & 0x87f087f0;
        const auto values = __hmul2_rn(bit_cast<__nv_bfloat162>(tiny), bit_cast<__nv_bfloat162>(0x77807780U));
        registers[i] = bit_cast<uint32_t>(__hmul2_rn(values, scales_[strip][i % 2]));
      }
      operands[step] = bit_cast<uint4>(registers);
#pragma unroll
      for (int i = 0; i < 2; ++i) carries_[strip][i] |= (words[i][step] + 0x01010101) ^ words[i][step];
    }
  }

 private:
  // The upper one, within the tile.
  __device__ __forceinline__ int own_row(int strip) const {
    return (fragment_row(strip) < p_.rows ? fragment_row(strip) : 0) + lane_index() / 4;
  }

  const KernelParams& p_;
  TileOrigin origin_;
  uint32_t tokens_;
  const uint8_t* weights_;
  __nv_bfloat162 scales_[S::kStrips][2];
  // Adding 1 to each code changes some top bit if, and only if, some code is NaN.
  uint32_t carries_[S::kStrips][2]{};
};

}  // namespace octad::cuda::sm90
