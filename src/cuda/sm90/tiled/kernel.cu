// The block-FP8 product for any number of tokens.
//
// A block computes tiles of `kTokens` by `kRows`, 128 terms to a stage of its ring. The tokens are wgmma's 64-row
// operand, so a thread needs only two tokens' scales for each strip.
//
//   last warpgroup   gives up its registers; one warp loads tiles by TMA, another gathers their scales
//   the others       each take one or two strips of 64 tokens: multiply 128 terms, then move the partial sums to
//                    float32 under their scales. While one does that, the tensor cores work for the other.
//
// The blocks of a cluster either split K for one tile, or take neighbouring tiles and multicast what they share.
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/split_sum.cuh"
#include "cuda/sm90/tiled/epilogue.cuh"
#include "cuda/sm90/tiled/producer.cuh"

namespace octad::cuda::sm90 {
namespace {

template <int kTokens, int kRows>
struct Shape {
  static constexpr TiledLayout kLayout{kTokens, kRows};
  static constexpr int kStrips = kLayout.strips_per_group();
  static constexpr int kConsumerWarps = 4 * kLayout.consumer_groups();
  static constexpr int kLaunchRegisters = kLayout.launch_registers();
  static constexpr int kConsumerRegisters = kLayout.consumer_registers();
  static constexpr int kRowsPerScale = kLayout.rows_per_scale();
  static constexpr int kBoxCols = kLayout.box_cols();
  static constexpr int kStageBytes = kLayout.stage_bytes();
  static constexpr int kScaleStageBytes = kLayout.scale_stage_bytes();
  using Sums = float[kStrips][kRows / 2];
  using Sum = SplitSum<32 * kConsumerWarps>;
};

// Adds one tile's range of K to `sums`.
template <int kTokens, int kRows>
__device__ __forceinline__ void multiply(typename Shape<kTokens, kRows>::Sums& sums, const KernelParams& p,
                                         uint32_t shared, uint32_t scales, int count, Ring& ring) {
  using S = Shape<kTokens, kRows>;
  constexpr int kWeightScales = kRows / S::kRowsPerScale;
  const int warp = warp_index();
  const int group_token = warp / 4 * S::kStrips * kStripRows;
  const uint32_t first_handle = ptx::tile_handle(shared);
  const uint32_t own_scales = scales + 4 * (group_token + warp % 4 * kFragmentRows + lane_index() / 4);
  // A stage that a pair fills together is free once both have finished with it: one lane tells each block.
  const bool is_paired = p.sharing != Sharing::kNone;
  const bool releases = lane_index() < (is_paired ? 2 : 1);
  const Ring released{is_paired ? ptx::address_in_block(ring.barriers, lane_index() % 2) : ring.barriers, ring.stages};

#pragma unroll 1
  for (int i = 0; i < count; ++i, ring.advance()) {
    const uint32_t stage_handle = first_handle + ring.stage * (S::kStageBytes / 16);
    const int scale_stage = ring.stage * S::kScaleStageBytes;
    ring.wait_until_full();
    float weight_scales[kWeightScales];
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) {
      float partial[kRows / 2];
      ptx::start_product(partial, stage_handle + (group_token + strip * kStripRows) * (kBlockSize / 16),
                         stage_handle + kTokens * (kBlockSize / 16));
      const float upper = ptx::load_float(own_scales + scale_stage + 4 * strip * kStripRows);
      const float lower = ptx::load_float(own_scales + scale_stage + 4 * (strip * kStripRows + 8));
      if (strip == 0) {
#pragma unroll
        for (int run = 0; run < kWeightScales; ++run) {
          weight_scales[run] = ptx::load_float(scales + scale_stage + 4 * (kTokens + run));
        }
      }
      ptx::finish_product<0>(partial);
      if (strip == S::kStrips - 1) {
        __syncwarp();
        if (releases) ptx::arrive_in_cluster(released.empty(ring.stage));
      }
#pragma unroll
      for (int j = 0; j < kRows / 2; ++j) {
        const float scale = (j % 4 < 2 ? upper : lower) * weight_scales[2 * j / S::kRowsPerScale];
        sums[strip][j] = fmaf(partial[j], scale, sums[strip][j]);
      }
    }
  }
}

template <int kTokens, int kRows>
__device__ __forceinline__ void consume(const KernelParams& p, uint32_t shared, const TiledLayout& layout,
                                        const KRange& range, Ring ring) {
  using S = Shape<kTokens, kRows>;
  constexpr int kQuads = kRows / 8;
  const int warp = warp_index();
  const int first_fragment = warp / 4 * S::kStrips * 4 + warp % 4;
  const uint32_t scales = shared + layout.scales_offset();
  // The ring's barriers already order all reads; this orders the output's writes after the kernel ahead.
  ptx::wait_for_previous_kernel();

  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance()) {
    typename S::Sums sums = {};
    ring.wait_until_full();
    const auto origin =
        bit_cast<TileOrigin>(ptx::load_float2(scales + ring.stage * S::kScaleStageBytes + layout.origin_offset()));
    multiply<kTokens, kRows>(sums, p, shared, scales, range.count, ring);
    if (stores_by_tma(p)) {
      // The staging area is the ring, which the other warps may still be reading.
      if (!p.is_persistent) ptx::sync_first_threads<32 * S::kConsumerWarps>();
      store_by_tma<S::kBoxCols>(p, shared + layout.output_offset() + warp * (layout.output_bytes() / S::kConsumerWarps),
                                origin.token + first_fragment * kFragmentRows, origin.row, sums);
      continue;
    }
    typename S::Sum total(p, shared, ring.sum_barrier(), range.rank);
    total.begin(kTokens / kFragmentRows * kQuads);
#pragma unroll
    for (int strip = 0; strip < S::kStrips; ++strip) total.contribute(first_fragment + 4 * strip, sums[strip]);
    total.collect([&](int quad, float4 result) {
      const int token = origin.token + quad / kQuads * kFragmentRows + lane_index() / 4;
      const int col = origin.row + quad % kQuads * 8 + lane_index() % 4 * 2;
      store_pairs(p, {token, col}, {token + 8, col}, result);
    });
    return;
  }
  if (ptx::elect_one()) ptx::wait_for_store_reads();
}

template <int kTokens, int kRows>
__global__ void __maxnreg__((Shape<kTokens, kRows>::kLaunchRegisters))
    tiled_product(const __grid_constant__ KernelParams p) {
  using S = Shape<kTokens, kRows>;
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const uint32_t shared = ptx::shared_address(shared_memory);
  const TiledLayout layout{kTokens, kRows, p.stages, p.is_persistent};
  const Ring ring{shared + layout.barriers_offset(), p.stages};
  const int warp = warp_index();
  const bool is_paired = p.sharing != Sharing::kNone;

  if (warp == 0) ring.init(kFullArrivals, S::kConsumerWarps * (is_paired ? 2 : 1));
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_map(p.token_map);
    if (stores_by_tma(p)) ptx::prefetch_map(p.output_map);
  }
  __syncthreads();
  if (is_paired) ptx::meet_cluster();

  if (warp >= S::kConsumerWarps) {
    ptx::shrink_registers<TiledLayout::kProducerRegisters>();
    if (warp == S::kConsumerWarps) {
      if (ptx::elect_one()) load_tiles<kTokens, kRows>(p, shared, KRange(p), ring);
      __syncwarp();
    } else if (warp == S::kConsumerWarps + 1) {
      gather_scales<kTokens, kRows>(p, shared + layout.scales_offset(), KRange(p), ring);
    }
    S::Sum::pass(p.splits);
  } else {
    ptx::grow_registers<S::kConsumerRegisters>();
    consume<kTokens, kRows>(p, shared, layout, KRange(p), ring);
  }
}

struct Instances {
  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = kTiles[kInstance];
    if constexpr (kTile.family == Family::kTiled) return tiled_product<kTile.tokens, kTile.rows>;
    return nullptr;
  }
};

}  // namespace

Kernel tiled_kernel(int instance) { return look_up<Instances>(instance); }

}  // namespace octad::cuda::sm90
