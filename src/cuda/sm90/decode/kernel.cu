// The block-FP8 product for few tokens, where the time goes into reading the weights once.
//
// A block takes up to 256 weight rows and a range of K; the blocks of a cluster share rows and split K. The weights
// are wgmma's 64-row operand and the tokens its narrow one, so the sums are the output transposed.
//
//   warp 8      streams weight tiles into the ring, and starts to while the kernel ahead still runs
//   warps 0-7   bring in a chunk of activations, quantizing them if they are floats; multiply it, 128 terms at a time,
//               moving each partial sum to float32 under its scales; at the end, add up the cluster's sums
//
// Two blocks fit on an SM, so that the next layer's weights are arriving while this one finishes.
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/decode/chunk.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/split_sum.cuh"

namespace octad::cuda::sm90 {
namespace {

constexpr int kConsumerWarps = DecodeLayout::kConsumerThreads / 32;
using DecodeSum = SplitSum<DecodeLayout::kConsumerThreads>;

// What both roles know of their block.
struct Work {
  uint32_t shared;
  DecodeLayout layout;
  KRange range;
  int first_row;
};

__device__ __forceinline__ void produce(const KernelParams& p, const Work& work, Ring ring, int already_loaded) {
  const WeightLoader weights(p, work.first_row, p.rows);
  const KRange& range = work.range;
  if (p.trigger == 0) ptx::allow_next_kernel();
  for (int i = already_loaded; i < min(range.count, already_loaded + p.prefetch); ++i)
    weights.prefetch(range.first + i);
  ptx::wait_for_previous_kernel();
  if (p.trigger == 1) ptx::allow_next_kernel();
  for (int i = 0; i < range.count; ++i, ring.advance()) {
    if (i < already_loaded) continue;
    ring.wait_until_empty();
    ptx::arrive_expecting(ring.full(), weights.bytes());
    weights.load({work.shared + ring.stage * work.layout.stage_bytes(), ring.full(), false}, range.first + i);
  }
  ptx::allow_next_kernel();
}

// Fills the ring with packed weights, without waiting for the kernel ahead. Returns how many stages that took.
__device__ __forceinline__ int start_loading(const KernelParams& p, const Work& work, const Ring& ring) {
  const int count = WeightLoader::is_packed(p) ? min(p.stages, work.range.count) : 0;
  if (ptx::elect_one()) {
    const WeightLoader weights(p, work.first_row, p.rows);
    for (int i = 0; i < count; ++i) {
      ptx::arrive_expecting(ring.full(i), weights.bytes());
      weights.load({work.shared + i * work.layout.stage_bytes(), ring.full(i), false}, work.range.first + i);
    }
  }
  __syncwarp();
  return count;
}

// A lane has two tokens of two rows. It trades with the lane of the neighbouring row, to store two rows of one token.
__device__ __forceinline__ void store_transposed(const KernelParams& p, int first_token, int first_row, float4 quad) {
  const bool is_odd_row = lane_index() / 4 % 2 != 0;
  const int token = first_token + lane_index() % 4 * 2 + (is_odd_row ? 1 : 0);
  const int row = first_row + lane_index() / 8 * 2;
  const float upper = __shfl_xor_sync(~0U, is_odd_row ? quad.x : quad.y, 4);
  const float lower = __shfl_xor_sync(~0U, is_odd_row ? quad.z : quad.w, 4);
  store_pairs(p, {token, row}, {token, row + 8},
              is_odd_row ? float4{upper, quad.y, lower, quad.w} : float4{quad.x, upper, quad.z, lower});
}

// Strip s of warpgroup g is rows 128s + 64g on. A strip that reaches past the block's rows reads on into the next
// stage, or the chunk, and those sums are dropped.
template <int kTokens, int kStrips, DType kInput>
__device__ __forceinline__ void consume(const KernelParams& p, const Work& work, Ring ring) {
  using Activations = Chunk<kTokens, kInput>;
  constexpr int kQuads = kTokens / 8;
  const Product& product = p.product;
  const int warp = warp_index();
  const int group_row = warp / 4 * kStripRows;
  const uint32_t token_tiles = work.shared + work.layout.chunk_offset();
  const uint32_t token_scales = work.shared + work.layout.scales_offset();

  // Lane i holds the weight scale of the chunk's block i; a warp's 16 rows share it.
  Activations chunk(product.a, work.range.first, work.range.count);
  const float* scale_rows[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const uint32_t row =
        min(work.first_row + (strip * kConsumerWarps + warp) * kFragmentRows, static_cast<int>(product.n()) - 1);
    scale_rows[strip] = product.w.scales.at<float>(row / kBlockSize, work.range.first);
  }
  float fetched_scales[kStrips];
  const auto fetch = [&](int done) {
    chunk.fetch();
    const int block = min(done + lane_index() % Activations::kBlocks, work.range.count - 1);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      fetched_scales[strip] = scale_rows[strip][block * product.w.scales.col_stride];
  };
  if (warp == 0) prefetch_side_operands(product, work.first_row, p.rows, work.range);
  ptx::wait_for_previous_kernel();
  fetch(0);

  float sums[kStrips][4 * kQuads] = {};
  for (int done = 0; done < work.range.count; done += Activations::kBlocks) {
    const int blocks = min(Activations::kBlocks, work.range.count - done);
    // The other warpgroup may still be multiplying the last chunk.
    if (done > 0) ptx::sync_first_threads<DecodeLayout::kConsumerThreads>();
    chunk.stage(token_tiles, token_scales);
    float weight_scales[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) weight_scales[strip] = fetched_scales[strip];
    ptx::sync_first_threads<DecodeLayout::kConsumerThreads>();
    if (done + blocks < work.range.count) fetch(done + blocks);
    if (group_row >= p.rows) continue;

#pragma unroll 1
    for (int block = 0; block < blocks; ++block, ring.advance()) {
      const uint32_t weights = work.shared + ring.stage * work.layout.stage_bytes() + group_row * kBlockSize;
      const uint32_t tokens = ptx::tile_handle(token_tiles + block * Activations::kTileBytes);
      ring.wait_until_full();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float partial[4 * kQuads];
        ptx::start_product(partial, ptx::tile_handle(weights + strip * 2 * kStripRows * kBlockSize), tokens);
        const float weight_scale = __shfl_sync(~0U, weight_scales[strip], block);
        const auto scales_of = [&](int quad) {
          const float2 pair = ptx::load_float2(token_scales + (block * kTokens + 8 * quad + lane_index() % 4 * 2) * 4);
          return float2{pair.x * weight_scale, pair.y * weight_scale};
        };
        float2 scales = scales_of(0);
        ptx::finish_product<0>(partial);
        if (strip == kStrips - 1 && lane_index() == 0) ptx::arrive(ring.empty());
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          if (quad > 0) scales = scales_of(quad);
#pragma unroll
          for (int i = 4 * quad; i < 4 * quad + 4; ++i) {
            sums[strip][i] = fmaf(partial[i], i % 2 == 0 ? scales.x : scales.y, sums[strip][i]);
          }
        }
      }
    }
  }

  const int fragments = p.rows / kFragmentRows;
  DecodeSum total(p, work.shared, ring.sum_barrier(), work.range.rank);
  total.begin(fragments * kQuads);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int fragment = strip * kConsumerWarps + warp;
    if (fragment < fragments) total.contribute(fragment, sums[strip]);
  }
  total.collect([&](int quad, float4 result) {
    store_transposed(p, quad % kQuads * 8, work.first_row + quad / kQuads * kFragmentRows, result);
  });
}

template <int kTokens, int kStrips, DType kInput>
__global__ void __maxnreg__(DecodeLayout::kRegisters) decode_product(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const Work work{ptx::shared_address(shared_memory), DecodeLayout{p.rows, p.stages}, KRange(p),
                  static_cast<int>(ptx::cluster_index()) * p.rows};
  const Ring ring{work.shared + work.layout.barriers_offset(), p.stages};
  const bool is_producer = warp_index() == kConsumerWarps;
  if (is_producer) ring.init(1, p.rows > kStripRows ? kConsumerWarps : kConsumerWarps / 2);
  __syncthreads();

  if (is_producer) {
    const int already_loaded = start_loading(p, work, ring);
    if (ptx::elect_one()) produce(p, work, ring, already_loaded);
    __syncwarp();
    DecodeSum::pass(p.splits);
  } else {
    consume<kTokens, kStrips, kInput>(p, work, ring);
  }
}

template <DType kInput>
struct Instances {
  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = kTiles[kInstance];
    if constexpr (kTile.family == Family::kDecode)
      return decode_product<kTile.tokens, kTile.rows / (2 * kStripRows), kInput>;
    return nullptr;
  }
};

}  // namespace

Kernel decode_kernel(int instance, DType activations) {
  switch (activations) {
    case DType::kE4M3: return look_up<Instances<DType::kE4M3>>(instance);
    case DType::kFloat16: return look_up<Instances<DType::kFloat16>>(instance);
    default: return look_up<Instances<DType::kBFloat16>>(instance);
  }
}

}  // namespace octad::cuda::sm90
