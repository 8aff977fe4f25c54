// The product of 16-bit activations and weights that are decoded in registers, for any number of tokens.
//
// The weights are wgmma's 64-row operand and the tokens its narrow one, so the sums are the output transposed. A block
// computes tiles of `kTokens` by up to `kRows`, 128 terms to a stage of its ring.
//
//   last warpgroup   gives up its registers; one thread streams the weights, from before the kernel ahead has ended,
//                    and one the tokens
//   the others       each take one or two strips of 64 rows (multiplier.cuh, or scaling.cuh for a few tokens)
//
// Either the blocks of a cluster split K for one tile, or a block walks over tiles and TMA stores them. Under one
// `Summing` every sum is made in the same order whatever the tile, so only a split changes the bits.
//
// mx.cuh and mx_codes.cuh have the producers and multipliers for MXFP8 weights that are not packed.
#pragma once

#include <climits>

#include "cuda/sm90/split_sum.cuh"
#include "cuda/sm90/stream.cuh"
#include "cuda/sm90/tiled/epilogue.cuh"
#include "cuda/sm90/tiled/schedule.cuh"
#include "cuda/sm90/weight_only/multiplier.cuh"
#include "cuda/sm90/weight_only/mx.cuh"
#include "cuda/sm90/weight_only/mx_codes.cuh"
#include "cuda/sm90/weight_only/scaling.cuh"

namespace octad::cuda::sm90 {

constexpr int kDecodingWarps = WeightOnlyLayout::kConsumerThreads / 32;

template <class S>
using PackedMultiplier = std::conditional_t<S::kScalesSums, ScalingMultiplier<S>, DecodingMultiplier<S>>;
template <class S>
using MultiplierOf = std::conditional_t<S::kKeepsCodes, MxCodesMultiplier<S>,
                                        std::conditional_t<S::kIsMx, MxMultiplier<S>, PackedMultiplier<S>>>;

/// Lays a warp's 16 rows of a strip out in its box, which has a row of 128 swizzled bytes for each token.
template <DType kType, int kRegisters>
__device__ __forceinline__ void stage_transposed(uint32_t box, const float (&sums)[kRegisters]) {
  const int token = lane_index() % 8 + lane_index() / 16 * 8;
  const uint32_t address = box + gpu_tiles::swizzled_offset(token, (warp_index() % 4 * 2 + lane_index() / 8 % 2) * 16);
#pragma unroll
  for (int first = 0; first < kRegisters; first += 8) {
    const auto pair = [&](int i) { return narrow_pair<kType>(sums[first + i], sums[first + i + 1]); };
    ptx::store_matrices<true>(address + 2 * first * kBlockSize, {pair(0), pair(2), pair(4), pair(6)});
  }
}

template <class S>
__device__ __forceinline__ void store_transposed_by_tma(const KernelParams& p, uint32_t staging,
                                                        const TileOrigin& origin, typename S::Sums& sums) {
  const int group = warp_index() / 4;
  const auto box = [&](int strip) { return staging + (2 * strip + group) * S::kTokens * kBlockSize; };
  if (p.is_persistent) {
    if (issues_stores()) ptx::wait_for_store_reads();
    __syncwarp();
    ptx::sync_warpgroup(group);
  } else {
    // The staging area is the ring, which the other warps may still be reading.
    ptx::sync_first_threads<WeightOnlyLayout::kConsumerThreads>();
  }
#pragma unroll
  for (int strip = 0; strip < S::kStrips; ++strip) {
    if (p.bias.rows != 0) {
      const int row = origin.row + fragment_row(strip) + lane_index() / 4;
      const float2 addends{load_bias_pair(origin.bias(p), row).x, load_bias_pair(origin.bias(p), row + 8).x};
#pragma unroll
      for (int i = 0; i < S::kTokens / 2; ++i) sums[strip][i] += i % 4 < 2 ? addends.x : addends.y;
    }
    if (p.out.dtype == DType::kBFloat16) {
      stage_transposed<DType::kBFloat16>(box(strip), sums[strip]);
    } else {
      stage_transposed<DType::kFloat16>(box(strip), sums[strip]);
    }
  }
  ptx::fence_for_async_readers();
  ptx::sync_warpgroup(group);
  if (S::kIsGrouped && origin.tokens < S::kTokens) {
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      store_part_of_box(p.out, origin.token, origin.tokens, origin.row + (2 * strip + group) * kStripRows, box(strip));
    }
  } else if (issues_stores()) {
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      ptx::store_box(p.output_map, origin.token, origin.row + (2 * strip + group) * kStripRows, box(strip));
    }
    ptx::commit_stores();
  }
  __syncwarp();
}

template <class S>
__device__ __forceinline__ void decode_and_multiply(const KernelParams& p, const uint8_t* shared_memory,
                                                    const WeightOnlyLayout& layout, Ring ring) {
  const uint32_t shared = ptx::shared_address(shared_memory);
  const KRange range(p);
  if constexpr (S::kIsGrouped) {
    // A block may have no tile at all.
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
  } else if (warp_index() == 0) {
    prefetch_side_operands(p, Schedule(p, S::kTokens, p.rows).origin(), p.rows, range);
  }
  for (ScheduleOf<S, true> schedule(p, S::kTokens, p.rows); schedule.has_tile(); schedule.advance()) {
    const TileOrigin origin = schedule.origin();
    MultiplierOf<S> multiplier(p, shared_memory, layout, origin);
    // The ring's barriers already order all reads; this orders the output's writes after the kernel ahead.
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    typename S::Sums sums = {};
    multiplier.run(sums, range.count, ring);
    if constexpr (S::layout().can_store_by_tma()) {
      if (S::kIsGrouped || p.stores_by_tma) {
        store_transposed_by_tma<S>(p, shared + layout.output_offset(), origin, sums);
        continue;
      }
    }
    const int fragments = p.rows / kFragmentRows;
    const SplitSum<WeightOnlyLayout::kConsumerThreads, S::kTokens / 8, float> total(p, shared, ring.sum_barrier(),
                                                                                    range.rank, fragments);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      if (fragment_row(strip) < p.rows) total.contribute(fragment_row(strip) / kFragmentRows, sums[strip]);
    }
    total.collect([&](int fragment, int first_quad, const auto& quads) {
      store_transposed(p, {}, origin.token + 8 * first_quad, origin.row + fragment * kFragmentRows, quads);
    });
    return;
  }
  if (issues_stores()) ptx::wait_for_store_reads();
}

/// Brings into L2 what the consumers of a tile read from there before they can start.
__device__ __forceinline__ void prefetch_row_factors(const KernelParams& p, const TileOrigin& origin) {
  const int rows = min(p.rows, p.padded_rows - origin.row);
  ptx::prefetch_bytes(origin.packed_weights(p) + p.fragments.row_scales() + 4 * origin.row, 4 * rows);
  ptx::prefetch_bytes(origin.packed_weights(p) + p.fragments.row_zeros() + origin.row, rows);
  ptx::prefetch_bytes(origin.packed_weights(p) + p.fragments.row_exponents() + origin.row, rows);
}

/// Called by one thread of each of two warps.
template <class S>
__device__ __forceinline__ void stream_operand(const KernelParams& p, uint32_t shared, const WeightOnlyLayout& layout,
                                               Ring ring, bool takes_weights) {
  const KRange range(p);
  for (ScheduleOf<S> schedule(p, S::kTokens, p.rows); schedule.has_tile(); schedule.advance()) {
    const TileOrigin origin = schedule.origin();
    if constexpr (S::kKeepsCodes) {
      stream_mx_codes<S>(p, shared, layout, origin, range, ring, takes_weights);
    } else if (S::kIsMx && takes_weights) {
      stream_mx(p, shared + layout.weights_offset(), origin.row, range, ring);
    } else if (takes_weights) {
      const Slab slab{origin.row, p.rows, shared + layout.weights_offset(), layout.weight_stage_bytes(),
                      layout.row_bytes};
      if (S::kIsGrouped) prefetch_row_factors(p, origin);
      stream_packed<S::kStrips + 1, false, false>(p, origin.packed_weights(p), slab, range, ring);
    } else {
      const Slab slab{origin.token, S::kTokens, shared, layout.token_stage_bytes(), 2 * kBlockSize};
      // A bundle may start anywhere, so its boxes are always whole.
      stream_boxes<false, false, 2>(p, p.token_maps, S::kIsGrouped ? INT_MAX : static_cast<int>(p.out.rows), false,
                                    slab, range, ring, [](int /*col*/) {});
    }
  }
}

template <class S>
__global__ void __maxnreg__(S::layout().launch_registers())
    weight_only_product(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const uint32_t shared = ptx::shared_address(shared_memory);
  const WeightOnlyLayout layout{S::kTokens, p.rows,         S::kGroups, p.fragments.unit_bytes / kFragmentRows,
                                p.stages,   p.is_persistent};
  const Ring ring{shared + layout.barriers_offset(), p.stages};
  const int warp = warp_index();
  if (warp == kDecodingWarps) ring.init(S::kKeepsCodes ? 2 + kMxScaleThreads : 2, WeightOnlyLayout::kConsumerThreads);
  __syncthreads();

  if (warp < kDecodingWarps) {
    ptx::grow_registers<S::layout().consumer_registers()>();
    decode_and_multiply<S>(p, shared_memory, layout, ring);
  } else {
    ptx::shrink_registers<WeightOnlyLayout::kProducerRegisters>();
    if constexpr (S::kKeepsCodes) {
      if (warp >= kDecodingWarps + 2) stream_mx_scales<S>(p, shared, layout, ring);
    }
    if (warp < kDecodingWarps + 2 && ptx::elect_one())
      stream_operand<S>(p, shared, layout, ring, warp == kDecodingWarps);
  }
}

template <Summing kSumming, DType kType, bool kIsGrouped>
struct WeightOnlyInstances {
  static constexpr size_t kCount = kIsGrouped ? kGroupedTiles.size() : kTiles.size();

  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = tile_of(kInstance, kIsGrouped);
    if constexpr (kTile.has(kSumming))
      return weight_only_product<DecodingShape<kTile.tokens, kTile.rows, kSumming, kType, kIsGrouped>>;
    return nullptr;
  }
};

template <DType kType, bool kIsGrouped>
Kernel weight_only_kernel(int instance, Summing summing) {
  using enum Summing;
  switch (summing) {
    case kScalingUInt4: return look_up<WeightOnlyInstances<kScalingUInt4, kType, kIsGrouped>>(instance);
    case kScalingUInt8: return look_up<WeightOnlyInstances<kScalingUInt8, kType, kIsGrouped>>(instance);
    case kScalingE4M3: return look_up<WeightOnlyInstances<kScalingE4M3, kType, kIsGrouped>>(instance);
    case kDecodingUInt4: return look_up<WeightOnlyInstances<kDecodingUInt4, kType, kIsGrouped>>(instance);
    case kDecodingUInt4Finely: return look_up<WeightOnlyInstances<kDecodingUInt4Finely, kType, kIsGrouped>>(instance);
    case kDecodingUInt8: return look_up<WeightOnlyInstances<kDecodingUInt8, kType, kIsGrouped>>(instance);
    case kDecodingE4M3: return look_up<WeightOnlyInstances<kDecodingE4M3, kType, kIsGrouped>>(instance);
    default: return look_up<WeightOnlyInstances<kDecodingE2M1, kType, kIsGrouped>>(instance);
  }
}

}  // namespace octad::cuda::sm90
