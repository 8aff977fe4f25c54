// The four warps that fill a tiled kernel's ring: with weights, with tokens, and with their scales.
#pragma once

#include <cstdint>

#include "cuda/sm90/stream.cuh"
#include "cuda/sm90/tiled/rolling.cuh"
#include "cuda/sm90/tiled/schedule.cuh"

namespace octad::cuda::sm90 {

/// A thread for each operand, and each lane of the warp that gathers scales.
constexpr int kFullArrivals = 2 + 32;

/// Called by one thread.
template <int kTokens, int kRows, bool kToPair>
__device__ __forceinline__ void load_weights(const KernelParams& p, uint32_t shared, const KRange& range, Ring ring) {
  constexpr TiledLayout kLayout{kTokens, kRows};
  constexpr int kPanels = ceil_div(kRows + gpu_tiles::kPanelRows - kLayout.rows_per_scale(), gpu_tiles::kPanelRows);
  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance()) {
    const Slab slab{schedule.origin().row, kRows, shared + kTokens * kBlockSize, kLayout.stage_bytes()};
    stream_weights<kPanels, kToPair, false>(p, slab, range, ring);
  }

  // The other block's consumers arrive on this block's barriers, which must outlive that.
  if (p.sharing == Sharing::kNone) return;
#pragma unroll 1
  for (int i = 0; i < p.stages; ++i, ring.advance()) ring.wait_until_empty();
}

/// Called by one thread.
template <int kTokens, int kRows, bool kRolls, bool kToPair>
__device__ __forceinline__ void load_tokens(const KernelParams& p, uint32_t shared, const KRange& range, Ring ring) {
  constexpr TiledLayout kLayout{kTokens, kRows};
  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance()) {
    const TileOrigin origin = schedule.origin();
    stream_boxes<kToPair, false>(p, p.token_maps, p.token_scales.last_row + 1, false,
                                 {origin.token, kTokens, shared, kLayout.stage_bytes()}, range, ring,
                                 [&] { wait_for_tokens<kTokens, kRolls>(p, origin.token); });
  }
}

/// Called by two whole warps, which take the stages in turns. A stage gets one scale per token, then one per run of
/// weight rows; beyond the edges they repeat the last. A lane copies `kWidth` tokens' at a time: one takes any strides.
template <int kTokens, int kRows, bool kRolls, int kWidth>
__device__ __forceinline__ void gather_scales(const KernelParams& p, uint32_t scales, const KRange& range, Ring ring,
                                              int turn) {
  constexpr TiledLayout kLayout{kTokens, kRows};
  constexpr int kWeightScales = kLayout.weight_scales();
  static_assert(kWeightScales <= TiledLayout::kWeightScaleSlots);
  const int lane = lane_index();
  if (turn == 1) ring.advance();
  int i = turn;
  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance(), i -= range.count) {
    const TileOrigin origin = schedule.origin();
    const char* weight_scale = p.weight_scales.at(origin.row + lane * kLayout.rows_per_scale(), range.first + i);
    const char* token_scales = p.token_scales.at(0, range.first + i);
    uint32_t run_offsets[ceil_div(kTokens, 32 * kWidth)];
    if constexpr (kWidth > 1) {
#pragma unroll
      for (int token = 0; token < kTokens; token += 32 * kWidth) {
        run_offsets[token / (32 * kWidth)] =
            min(origin.token + token + kWidth * lane, p.token_scales.last_row) / kWidth;
      }
    }
    wait_for_tokens<kTokens, kRolls>(p, origin.token);
#pragma unroll 1
    for (; i < range.count; i += 2, ring.advance(), ring.advance()) {
      const uint32_t slot = scales + ring.stage * kLayout.scale_stage_bytes();
      ring.wait_until_empty();
      if (lane < kWeightScales) ptx::load_words<1>(slot + 4 * (kTokens + lane), weight_scale);
#pragma unroll
      for (int token = 0; token < kTokens; token += 32 * kWidth) {
        const uint64_t offset = kWidth == 1 ? p.token_scales.offset_of(origin.token + token + lane)
                                            : uint64_t{run_offsets[token / (32 * kWidth)]} * 4 * kWidth;
        if (kTokens % (32 * kWidth) == 0 || kWidth * lane < kTokens) {
          ptx::load_words<kWidth>(slot + 4 * (token + kWidth * lane), token_scales + offset);
        }
      }
      ptx::arrive_after_words(ring.full());
      weight_scale += 2 * p.weight_scales.block_stride_bytes;
      token_scales += 2 * p.token_scales.block_stride_bytes;
    }
  }
  ptx::wait_for_words();
}

/// Every instruction that these warps issue delays a consumer's additions, so their loops are as short as can be.
template <int kTokens, int kRows, bool kRolls>
__device__ __forceinline__ void produce(const KernelParams& p, uint32_t shared, uint32_t scales, const Ring& ring,
                                        int warp) {
  const KRange range(p);
  if (warp < 2) {
    // The other lanes end here: were they to wait for this one, each of its waits would turn into polling.
    if (!ptx::elect_one()) return;
    if (warp == 0 && p.sharing == Sharing::kWeights) {
      load_weights<kTokens, kRows, true>(p, shared, range, ring);
    } else if (warp == 0) {
      load_weights<kTokens, kRows, false>(p, shared, range, ring);
    } else if (p.sharing == Sharing::kTokens) {
      load_tokens<kTokens, kRows, kRolls, true>(p, shared, range, ring);
    } else {
      load_tokens<kTokens, kRows, kRolls, false>(p, shared, range, ring);
    }
  } else if (kRolls || p.has_scale_runs) {
    gather_scales<kTokens, kRows, kRolls, 4>(p, scales, range, ring, warp - 2);
  } else {
    gather_scales<kTokens, kRows, kRolls, 1>(p, scales, range, ring, warp - 2);
  }
}

}  // namespace octad::cuda::sm90
