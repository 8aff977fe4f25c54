// The 8-bit product for any number of tokens.
//
// A block computes tiles of `kTokens` by `kRows`, 128 terms to a stage of its ring. The tokens are wgmma's 64-row
// operand, so a thread needs only two tokens' scales for each strip.
//
//   last warpgroup   gives up its registers; its warps load the weights, the tokens and their scales
//   the others       each take one or two strips of 64 tokens: multiply 128 terms, then move the partial sums to
//                    float32 under their scales. While one does that, the tensor cores work for the other.
//
// The blocks of a cluster either split K for one tile, or take neighbouring tiles and multicast what they share.
// A grouped product differs in its schedule, and leaves out the strips that a bundle does not reach.
#pragma once

#include "cuda/sm90/split_sum.cuh"
#include "cuda/sm90/tiled/epilogue.cuh"
#include "cuda/sm90/tiled/multiplier.cuh"
#include "cuda/sm90/tiled/producer.cuh"

namespace octad::cuda::sm90 {

template <int kQuads>
__device__ __forceinline__ void store_quads(const KernelParams& p, const FinalScales& scales, int first_token,
                                            int first_row, const float4 (&quads)[kQuads]) {
  float2 pairs[2][kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    pairs[0][i] = {quads[i].x, quads[i].y};
    pairs[1][i] = {quads[i].z, quads[i].w};
  }
  store_pairs(p, scales, first_token + lane_index() / 4, first_row + lane_index() % 4 * 2, pairs);
}

/// Left to itself, ptxas puts most totals into the register banks of their partial sums, which costs 4%. A kernel that
/// can split K has stores that prevent it (`swap_neighbours`). This gives them to one that cannot; they never run.
template <int kStrips, int kRegisters>
__device__ __forceinline__ void keep_banks_apart(const KernelParams& p, uint32_t shared,
                                                 const float (&sums)[kStrips][kRegisters]) {
  if (p.splits == 1) return;
#pragma unroll
  for (const auto& strip : sums) {
#pragma unroll
    for (int i = 0; i < kRegisters; i += 4, shared += kQuadBytes)
      ptx::store(shared, swap_neighbours({strip[i], strip[i + 1], strip[i + 2], strip[i + 3]}));
  }
}

template <class S>
__device__ __forceinline__ void consume(const KernelParams& p, uint32_t shared, const TiledLayout& layout,
                                        const KRange& range, Ring ring) {
  constexpr int kTokens = S::kTokens;
  constexpr int kRows = S::kRows;
  const int warp = warp_index();
  const int first_fragment = warp / 4 * S::kStrips * 4 + warp % 4;
  const int group_token = warp / 4 * S::kStrips * kStripRows;
  const bool has_final_scales = !S::kRolls && !is_unscaled(S::kSumming) && p.has_final_scales;
  const auto final_scales = [&](const TileOrigin& origin) {
    const uint32_t area = shared + layout.final_scales_offset();
    return FinalScales(area, origin.token, area + 4 * (kTokens + warp / 4 * kRows), origin.row);
  };
  const Multiplier<S> multiplier(p, shared, shared + layout.scales_offset(), ring);
  if (warp == 0) prefetch_for_first_tile<S>(p, kRows, range);
  // The ring's barriers already order all reads; this orders the output's writes after the kernel ahead.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  for (ScheduleOf<S, true> schedule(p, kTokens, kRows); schedule.has_tile(); schedule.advance()) {
    typename S::Sums sums = {};
    const TileOrigin origin = schedule.origin();
    const int token = origin.token + group_token;
    if (S::kIsGrouped && origin.tokens <= group_token) {
      multiplier.skip(range.count, ring);
      continue;
    }
    if (has_final_scales) {
      final_scales(origin).template fetch<kWarpgroupThreads>(p, origin, token, S::kStrips * kStripRows, kRows);
    }
    if (S::kIsGrouped && S::kStrips > 1 && origin.tokens <= group_token + kStripRows) {
      multiplier.template run<1>(p, sums, range.count, ring);
    } else {
      multiplier.run(p, sums, range.count, ring);
    }
    if constexpr (S::kIsGrouped && !sums_throughout(S::kSumming)) keep_banks_apart(p, shared, sums);
    if (S::kRolls || S::kIsGrouped || p.stores_by_tma) {
      float values[S::kStrips][kRows / 2];
#pragma unroll
      for (int i = 0; i < S::kStrips * kRows / 2; ++i) {
        values[i % S::kStrips][i / S::kStrips] = static_cast<float>(sums[i % S::kStrips][i / S::kStrips]);
      }
      if (has_final_scales) apply_final_scales(values, final_scales(origin), token, origin.row);
      if (S::kIsGrouped && !p.stores_by_tma) {
        // The next tile's final scales take the place of these.
        if (has_final_scales) ptx::sync_warpgroup(warp / 4);
        store_by_warps(p, shared + layout.output_offset(), origin, token, values);
        continue;
      }
      // The staging area is the ring, which the other warps may still be reading.
      if (!p.is_persistent) ptx::sync_first_threads<32 * S::kConsumerWarps>();
      store_by_tma<S::layout().box_cols()>(p, shared + layout.output_offset() + group_token * kRows * 2, origin, token,
                                           values);
      continue;
    }
    if (has_final_scales) ptx::wait_for_words();
    const SplitSum<32 * S::kConsumerWarps, kRows / 8, TotalSum<S::kSumming>> total(p, shared, ring.sum_barrier(),
                                                                                   range.rank, kTokens / kFragmentRows);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) total.contribute(first_fragment + 4 * strip, sums[strip]);
    total.collect([&](int fragment, int first_quad, const auto& quads) {
      store_quads(p, final_scales(origin), origin.token + fragment * kFragmentRows, origin.row + 8 * first_quad, quads);
    });
    return;
  }
  if (issues_stores()) ptx::wait_for_store_reads();
}

template <class S>
__global__ void __maxnreg__(S::layout().launch_registers()) tiled_product(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const uint32_t shared = ptx::shared_address(shared_memory);
  const TiledLayout layout{S::kTokens, S::kRows,        S::kRolls, S::kIsFine,
                           p.stages,   p.is_persistent, false,     S::kIsGrouped && !p.stores_by_tma};
  const Ring ring{shared + layout.barriers_offset(), p.stages};
  const int warp = warp_index();
  const bool is_paired = p.sharing != Sharing::kNone;

  if (warp == 0) ring.init(full_arrivals(p), S::kConsumerWarps * (is_paired ? 32 + 1 : 32));
  if (warp == 1 && ptx::elect_one()) {
    if (S::kIsGrouped || p.token_scales.last_row >= S::kTokens - 1) ptx::prefetch_map(p.token_maps.whole);
    if (p.stores_by_tma) ptx::prefetch_map(p.output_map);
  }
  if (!S::kRolls && !sums_throughout(S::kSumming) && p.has_final_scales) {
#pragma unroll 1
    for (int at = layout.scales_offset() + 16 * threadIdx.x; at < layout.barriers_offset();
         at += 16 * layout.threads()) {
      ptx::store(shared + at, float4{1, 1, 1, 1});
    }
  }
  __syncthreads();
  if (is_paired) ptx::meet_cluster();

  if (S::kRolls && warp >= S::kConsumerWarps + 4) {
    ptx::shrink_registers<TiledLayout::kQuantizerRegisters>();
    quantize_later_tokens<S::kTokens>(p);
  } else if (warp >= S::kConsumerWarps) {
    ptx::shrink_registers<S::layout().producer_registers()>();
    produce<S>(p, shared, shared + layout.scales_offset(), ring, warp - S::kConsumerWarps);
  } else {
    ptx::grow_registers<S::layout().consumer_registers()>();
    consume<S>(p, shared, layout, KRange(p), ring);
  }
}

template <Summing kSumming, bool kIsGrouped = false>
struct TiledInstances {
  static constexpr size_t kCount = kIsGrouped ? kGroupedTiles.size() : kTiles.size();

  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = tile_of(kInstance, kIsGrouped);
    if constexpr (kTile.family == Family::kTiled && kTile.has(kSumming)) {
      return tiled_product<Shape<kTile.tokens, kTile.rows, kSumming, kTile.rolls, kIsGrouped>>;
    }
    return nullptr;
  }
};

template <Summing kSumming>
Kernel tiled_kernel(int instance) {
  return look_up<TiledInstances<kSumming>>(instance);
}

}  // namespace octad::cuda::sm90
