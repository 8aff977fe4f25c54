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
  static constexpr int kStagesAtOnce = kLayout.stages_at_once();
  static constexpr int kConsumerWarps = 4 * kLayout.consumer_groups();
  static constexpr int kRowsPerScale = kLayout.rows_per_scale();
  static constexpr int kBoxCols = kLayout.box_cols();
  static constexpr int kScaleStageBytes = kLayout.scale_stage_bytes();
  using Sums = float[kStrips][kRows / 2];
};

// A consumer thread's view of the ring.
template <int kTokens, int kRows>
class Multiplier {
 public:
  using S = Shape<kTokens, kRows>;

  __device__ __forceinline__ Multiplier(const KernelParams& p, uint32_t shared, uint32_t scales, const Ring& ring)
      : group_token_(warp_index() / 4 * S::kStrips * kStripRows),
        first_handle_(ptx::tile_handle(shared)),
        scales_(scales),
        own_scales_(scales + 4 * (group_token_ + warp_index() % 4 * kFragmentRows + lane_index() / 4)),
        // A stage that a pair fills together is free once both have finished with it: one lane tells each block.
        releases_(lane_index() < (p.sharing == Sharing::kNone ? 1 : 2)),
        released_{p.sharing == Sharing::kNone ? ring.barriers : ptx::address_in_block(ring.barriers, lane_index() % 2),
                  ring.stages} {}

  /// Adds the next `count` stages to `sums`.
  __device__ __forceinline__ void run(typename S::Sums& sums, int count, Ring& ring) const {
    if constexpr (S::kStagesAtOnce == 2) {
#pragma unroll 1
      for (; count >= 2; count -= 2) {
        Step first;
        Step second;
        start(first, ring, 0);
        ring.advance();
        start(second, ring, 0);
        ring.advance();
        finish<1>(first, sums[0], true);
        finish<0>(second, sums[0], true);
      }
    }
#pragma unroll 1
    for (; count > 0; --count, ring.advance()) {
      Step step;
#pragma unroll
      for (int strip = 0; strip < S::kStrips; ++strip) {
        start(step, ring, strip);
        finish<0>(step, sums[strip], strip == S::kStrips - 1);
      }
    }
  }

 private:
  // One strip's product over one stage, and the scales that go with it.
  struct Step {
    float partial[kRows / 2];
    float weight_scales[kRows / S::kRowsPerScale];
    float upper;
    float lower;
    int stage;
  };

  __device__ __forceinline__ void start(Step& step, const Ring& ring, int strip) const {
    const uint32_t handle = first_handle_ + ring.stage * (kTokens + kRows) * ptx::kHandlesPerRow;
    const int scale_stage = ring.stage * S::kScaleStageBytes;
    if (strip == 0) ring.wait_until_full();
    ptx::start_product(step.partial, handle + (group_token_ + strip * kStripRows) * ptx::kHandlesPerRow,
                       handle + kTokens * ptx::kHandlesPerRow);
    step.stage = ring.stage;
    step.upper = ptx::load_float(own_scales_ + scale_stage + 4 * strip * kStripRows);
    step.lower = ptx::load_float(own_scales_ + scale_stage + 4 * (strip * kStripRows + 8));
    if (strip > 0) return;
#pragma unroll
    for (int run = 0; run < kRows / S::kRowsPerScale; ++run) {
      step.weight_scales[run] = ptx::load_float(scales_ + scale_stage + 4 * (kTokens + run));
    }
  }

  template <int kStillRunning>
  __device__ __forceinline__ void finish(Step& step, float (&sums)[kRows / 2], bool is_last_of_stage) const {
    ptx::wait_for_products<kStillRunning>();
    ptx::claim(step.partial);
    if (is_last_of_stage) {
      __syncwarp();
      if (releases_) ptx::arrive_in_cluster(released_.empty(step.stage));
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float scale = (i % 4 < 2 ? step.upper : step.lower) * step.weight_scales[2 * i / S::kRowsPerScale];
      sums[i] = fmaf(step.partial[i], scale, sums[i]);
    }
  }

  int group_token_;
  uint32_t first_handle_;
  uint32_t scales_;
  uint32_t own_scales_;
  bool releases_;
  Ring released_;
};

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
  // The ring's barriers already order all reads; this orders the output's writes after the kernel ahead.
  ptx::wait_for_previous_kernel();

  for (Schedule<kTokens, kRows> schedule(p); schedule.has_tile(); schedule.advance()) {
    typename S::Sums sums = {};
    ring.wait_until_full();
    const auto origin =
        bit_cast<TileOrigin>(ptx::load_float2(scales + ring.stage * S::kScaleStageBytes + layout.origin_offset()));
    multiplier.run(sums, range.count, ring);
    if (stores_by_tma(p)) {
      // The staging area is the ring, which the other warps may still be reading.
      if (!p.is_persistent) ptx::sync_first_threads<32 * S::kConsumerWarps>();
      store_by_tma<S::kBoxCols>(p, shared + layout.output_offset() + warp * (layout.output_bytes() / S::kConsumerWarps),
                                origin.token + first_fragment * kFragmentRows, origin.row, sums);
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
  if (ptx::elect_one()) ptx::wait_for_store_reads();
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

  if (warp == 0)
    ring.init(p.bulk_scales == 2 ? 2 + kRows / S::kRowsPerScale : kFullArrivals,
              S::kConsumerWarps * (is_paired ? 2 : 1));
  if (warp == 1 && stores_by_tma(p) && ptx::elect_one()) ptx::prefetch_map(p.output_map);
  __syncthreads();
  if (is_paired) ptx::meet_cluster();

  if (warp >= S::kConsumerWarps) {
    ptx::shrink_registers<TiledLayout::kProducerRegisters>();
    produce<kTokens, kRows, kRolls>(p, shared, shared + layout.scales_offset(), ring, warp - S::kConsumerWarps);
    pass_split_sum(p);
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
