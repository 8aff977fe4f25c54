// The block-FP8 product for any number of tokens.
//
// A block computes tiles of `kTokens` by `kRows`, 128 terms to a stage of its ring. The tokens are wgmma's 64-row
// operand, so a thread needs only two tokens' scales for each strip.
//
//   last warpgroup   gives up its registers; its warps load the weights, the tokens and their scales
//   the others       each take one or two strips of 64 tokens: multiply 128 terms, then move the partial sums to
//                    float32 under their scales. While one does that, the tensor cores work for the other.
//
// The blocks of a cluster either split K for one tile, or take neighbouring tiles and multicast what they share.
#include "cuda/sm90/split_sum.cuh"
#include "cuda/sm90/tiled/epilogue.cuh"
#include "cuda/sm90/tiled/multiplier.cuh"
#include "cuda/sm90/tiled/producer.cuh"

namespace octad::cuda::sm90 {
namespace {

template <int kQuads>
__device__ __forceinline__ void store_quads(const KernelParams& p, int first_token, int first_row,
                                            const float4 (&quads)[kQuads]) {
  float2 pairs[2][kQuads];
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    pairs[0][i] = {quads[i].x, quads[i].y};
    pairs[1][i] = {quads[i].z, quads[i].w};
  }
  store_pairs(p, first_token + lane_index() / 4, first_row + lane_index() % 4 * 2, pairs);
}

template <int kTokens, int kRows>
__device__ __forceinline__ void consume(const KernelParams& p, uint32_t shared, const TiledLayout& layout,
                                        const KRange& range, Ring ring) {
  using S = Shape<kTokens, kRows>;
  const int warp = warp_index();
  const int first_fragment = warp / 4 * S::kStrips * 4 + warp % 4;
  const uint32_t scales = shared + layout.scales_offset();
  const Multiplier<kTokens, kRows> multiplier(p, shared, scales, ring);
  if (warp == 0) prefetch_side_operands(p, Schedule<kTokens, kRows>(p).origin().row, kRows, range);
  // The ring's barriers already order all reads; this orders the output's writes after the kernel ahead.
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance()) {
    typename S::Sums sums = {};
    const TileOrigin origin = schedule.origin();
    multiplier.run(sums, range.count, ring);
    if (stores_by_tma(p)) {
      // The staging area is the ring, which the other warps may still be reading.
      if (!p.is_persistent) ptx::sync_first_threads<32 * S::kConsumerWarps>();
      const int group_token = warp / 4 * S::kStrips * kStripRows;
      store_by_tma<S::kBoxCols>(p, shared + layout.output_offset() + group_token * kRows * 2,
                                origin.token + group_token, origin.row, sums);
      continue;
    }
    const SplitSum<32 * S::kConsumerWarps, kRows / 8> total(p, shared, ring.sum_barrier(), range.rank,
                                                            kTokens / kFragmentRows);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) total.contribute(first_fragment + 4 * strip, sums[strip]);
    total.collect([&](int fragment, int first_quad, const auto& quads) {
      store_quads(p, origin.token + fragment * kFragmentRows, origin.row + 8 * first_quad, quads);
    });
    return;
  }
  if (issues_stores()) ptx::wait_for_store_reads();
}

template <int kTokens, int kRows, bool kRolls>
__global__ void __maxnreg__((TiledLayout{kTokens, kRows, kRolls}.launch_registers()))
    tiled_product(const __grid_constant__ KernelParams p) {
  using S = Shape<kTokens, kRows>;
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const uint32_t shared = ptx::shared_address(shared_memory);
  const TiledLayout layout{kTokens, kRows, kRolls, p.stages, p.is_persistent};
  const Ring ring{shared + layout.barriers_offset(), p.stages};
  const int warp = warp_index();
  const bool is_paired = p.sharing != Sharing::kNone;

  if (warp == 0) ring.init(kFullArrivals, S::kConsumerWarps * (is_paired ? 32 + 1 : 32));
  if (warp == 1 && ptx::elect_one()) {
    if (p.token_scales.last_row >= kTokens - 1) ptx::prefetch_map(p.token_maps.whole);
    if (stores_by_tma(p)) ptx::prefetch_map(p.output_map);
  }
  __syncthreads();
  if (is_paired) ptx::meet_cluster();

  if (kRolls && warp >= S::kConsumerWarps + 4) {
    ptx::shrink_registers<TiledLayout::kQuantizerRegisters>();
    quantize_later_tokens<kTokens>(p);
  } else if (warp >= S::kConsumerWarps) {
    ptx::shrink_registers<TiledLayout{kTokens, kRows, kRolls}.producer_registers()>();
    produce<kTokens, kRows, kRolls>(p, shared, shared + layout.scales_offset(), ring, warp - S::kConsumerWarps);
  } else {
    ptx::grow_registers<TiledLayout{kTokens, kRows, kRolls}.consumer_registers()>();
    consume<kTokens, kRows>(p, shared, layout, KRange(p), ring);
  }
}

struct Instances {
  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = kTiles[kInstance];
    if constexpr (kTile.family == Family::kTiled) return tiled_product<kTile.tokens, kTile.rows, kTile.rolls>;
    return nullptr;
  }
};

}  // namespace

Kernel tiled_kernel(int instance) { return look_up<Instances>(instance); }

}  // namespace octad::cuda::sm90
