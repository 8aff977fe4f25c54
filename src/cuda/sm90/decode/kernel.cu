// The 8-bit product for few tokens, where the time goes into reading the weights once.
//
// A block takes up to 128 weight rows and a range of K; the blocks of a cluster share rows and split K. The weights
// are wgmma's 64-row operand and the tokens its narrow one, so the sums are the output transposed.
//
//   warp 8      streams weight tiles into the ring, and starts to while the kernel ahead still runs
//   warps 0-7   bring in a chunk of activations, quantizing them if they are floats; multiply it, 128 terms at a time,
//               moving each partial sum to float32 under its scales; at the end, add up the cluster's sums
//
// Two blocks fit on an SM, so that the next layer's weights are arriving while this one finishes. In a grouped
// product each block has one bundle, and never splits K.
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/decode/chunk.cuh"
#include "cuda/sm90/split_sum.cuh"
#include "cuda/sm90/stream.cuh"

namespace octad::cuda::sm90 {
namespace {

constexpr int kConsumerWarps = DecodeLayout::kConsumerThreads / 32;

// What both roles know of their block.
struct Work {
  uint32_t shared;
  DecodeLayout layout;
  KRange range;
  int first_row;
};

// Adds `kBlocks` blocks of 128 terms, from the chunk's block `first` on. A product this narrow is mostly latency, so
// all of them are started before the first is awaited.
//
// The second warpgroup has the rows from 64 on. A strip that reaches past the block's rows reads on into the next
// stage, or the chunk, and those sums are dropped.
template <int kBlocks, Summing kSumming, int kRegisters>
__device__ __forceinline__ void multiply(TotalSum<kSumming> (&sums)[kRegisters], float weight_scales, const Work& work,
                                         int group_row, int first, Ring& ring) {
  constexpr int kTokens = 2 * kRegisters;
  const uint32_t weights = ptx::tile_handle(work.shared) + group_row * ptx::kHandlesPerRow;
  const uint32_t tokens = ptx::tile_handle(work.shared + work.layout.chunk_offset());
  const uint32_t token_scales = work.shared + work.layout.scales_offset() + lane_index() % 4 * 8;
  PartialSum<kSumming> partial[kBlocks][kRegisters];
  uint32_t used[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i, ring.advance()) {
    used[i] = ring.empty();
    ring.wait_until_full();
    ptx::start_product(partial[i], weights + ring.stage * work.layout.rows * ptx::kHandlesPerRow,
                       tokens + (first + i) * kTokens * ptx::kHandlesPerRow);
  }
  float factors[kBlocks];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) factors[i] = __shfl_sync(~0U, weight_scales, first + i);
  ptx::wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    if (lane_index() == 0) ptx::arrive(used[i]);
  }
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    ptx::claim(partial[i]);
#pragma unroll
    for (int quad = 0; quad < kRegisters / 4; ++quad) {
      if constexpr (kSumming == Summing::kInt8Throughout) {
#pragma unroll
        for (int j = 4 * quad; j < 4 * quad + 4; ++j) sums[j] += partial[i][j];
      } else {
        const float2 scales = ptx::load_float2(token_scales + ((first + i) * kTokens + 8 * quad) * 4);
#pragma unroll
        for (int j = 4 * quad; j < 4 * quad + 4; ++j) {
          sums[j] = fmaf(static_cast<float>(partial[i][j]), (j % 2 == 0 ? scales.x : scales.y) * factors[i], sums[j]);
        }
      }
    }
  }
}

template <int kTokens, Summing kSumming, DType kInput>
__device__ __forceinline__ void consume(const KernelParams& p, const Work& work, Ring ring) {
  using Activations = Chunk<kTokens, kInput>;
  const int warp = warp_index();
  const int group_row = warp / 4 * kStripRows;

  // Lane i holds the weight scale of the chunk's block i; a warp's 16 rows share it.
  Activations chunk(p, work.range.first, work.range.count);
  float fetched_scales = 1;
  const auto fetch = [&](int done) {
    chunk.fetch();
    if (p.weight_scales.data == nullptr) return;
    const int block = work.range.first + min(done + lane_index() % Activations::kBlocks, work.range.count - 1);
    fetched_scales = *reinterpret_cast<const float*>(p.weight_scales.at(work.first_row + warp * kFragmentRows, block));
  };
  if (warp == 0) prefetch_side_operands(p, {0, work.first_row}, p.rows, work.range);
  ptx::wait_for_previous_kernel();
  fetch(0);
  ptx::allow_next_kernel();
  const uint32_t area = work.shared + work.layout.final_scales_offset();
  const FinalScales final_scales(area, 0, area + 4 * DecodeLayout::kMostTokens, work.first_row);
  if (p.has_final_scales)
    final_scales.fetch<DecodeLayout::kConsumerThreads>(p, {0, work.first_row}, 0, kTokens, p.rows);

  TotalSum<kSumming> sums[kTokens / 2] = {};
  for (int done = 0; done < work.range.count; done += Activations::kBlocks) {
    const int blocks = min(Activations::kBlocks, work.range.count - done);
    // The other warpgroup may still be multiplying the last chunk.
    if (done > 0) ptx::sync_first_threads<DecodeLayout::kConsumerThreads>();
    chunk.stage(work.shared + work.layout.chunk_offset(), work.shared + work.layout.scales_offset());
    const float weight_scales = fetched_scales;
    ptx::sync_first_threads<DecodeLayout::kConsumerThreads>();
    if (done + blocks < work.range.count) fetch(done + blocks);
    if (group_row >= p.rows) continue;

    int block = 0;
#pragma unroll 1
    for (; block + 2 <= blocks; block += 2) multiply<2, kSumming>(sums, weight_scales, work, group_row, block, ring);
    if (block < blocks) multiply<1, kSumming>(sums, weight_scales, work, group_row, block, ring);
  }

  if (p.has_final_scales) ptx::wait_for_words();
  const int fragments = p.rows / kFragmentRows;
  const SplitSum<DecodeLayout::kConsumerThreads, kTokens / 8, TotalSum<kSumming>> total(
      p, work.shared, ring.sum_barrier(), work.range.rank, fragments);
  if (warp < fragments) total.contribute(warp, sums);
  total.collect([&](int fragment, int first_quad, const auto& quads) {
    store_transposed(p, final_scales, 8 * first_quad, work.first_row + fragment * kFragmentRows, quads);
  });
}

// What the consumers would be given if the tile's tokens were all there are.
__device__ __forceinline__ KernelParams narrowed(const KernelParams& p, const TileOrigin& origin) {
  const auto of_tokens = [&](const ScaleSource& all) {
    ScaleSource own = origin.token_scales(p, all);
    if (own.data != nullptr) own.data += own.offset_of(origin.token);
    own.last_row -= origin.token;
    return own;
  };
  KernelParams own = p;
  own.a.values = ExpertWeights::rows_of(p.a.values, origin.token, origin.tokens);
  own.out = ExpertWeights::rows_of(p.out, origin.token, origin.tokens);
  own.bias = origin.bias(p);
  own.token_scales = of_tokens(p.token_scales);
  own.final_token_scales = of_tokens(p.final_token_scales);
  own.weight_scales = origin.weight_scales(p, p.weight_scales);
  own.final_weight_scales = origin.weight_scales(p, p.final_weight_scales);
  return own;
}

template <int kTokens, Summing kSumming, DType kInput, bool kIsGrouped>
__global__ void __maxnreg__(DecodeLayout::kRegisters) decode_product(const __grid_constant__ KernelParams p) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Work work{ptx::shared_address(shared_memory), DecodeLayout{p.rows, p.stages}, KRange(p),
            static_cast<int>(ptx::cluster_index()) * p.rows};
  Ring ring{work.shared + work.layout.barriers_offset(), p.stages};
  const bool is_producer = warp_index() == kConsumerWarps;
  if (is_producer) ring.init(1, p.rows > kStripRows ? kConsumerWarps : kConsumerWarps / 2);
  __syncthreads();

  TileOrigin origin{0, work.first_row};
  if constexpr (kIsGrouped) {
    const GroupedSchedule<> schedule(p, kTokens, p.rows);
    // Even a grid without any tile must not end before the kernel ahead.
    if (!schedule.has_tile()) return blockIdx.x == 0 ? ptx::wait_for_previous_kernel() : void();
    origin = schedule.origin();
    work.first_row = origin.row;
  }
  if (!is_producer && kIsGrouped) {
    consume<kTokens, kSumming, kInput>(narrowed(p, origin), work, ring);
  } else if (!is_producer) {
    consume<kTokens, kSumming, kInput>(p, work, ring);
  } else if (ptx::elect_one()) {
    // The rows may straddle two panels.
    stream_weights<2, false, true>(p, origin, {origin.row, p.rows, work.shared, work.layout.stage_bytes()}, work.range,
                                   ring);
  }
}

template <Summing kSumming, DType kInput = DType::kE4M3, bool kIsGrouped = false>
struct Instances {
  static constexpr size_t kCount = kIsGrouped ? kGroupedTiles.size() : kTiles.size();

  template <size_t kInstance>
  static Kernel get() {
    constexpr Tile kTile = tile_of(kInstance, kIsGrouped);
    if constexpr (kTile.family == Family::kDecode && kTile.has(kSumming)) {
      static_assert(kTile.tokens <= DecodeLayout::kMostTokens);
      return decode_product<kTile.tokens, kSumming, kInput, kIsGrouped>;
    }
    return nullptr;
  }
};

}  // namespace

Kernel decode_kernel(int instance, Summing summing, DType activations) {
  if (summing == Summing::kInt8) return look_up<Instances<Summing::kInt8>>(instance);
  if (summing == Summing::kInt8Throughout) return look_up<Instances<Summing::kInt8Throughout>>(instance);
  if (summing != Summing::kE4M3) return nullptr;
  switch (activations) {
    case DType::kFloat16: return look_up<Instances<Summing::kE4M3, DType::kFloat16>>(instance);
    case DType::kBFloat16: return look_up<Instances<Summing::kE4M3, DType::kBFloat16>>(instance);
    default: return look_up<Instances<Summing::kE4M3>>(instance);
  }
}

Kernel grouped_decode_kernel(int instance, Summing summing) {
  using enum Summing;
  if (summing == kInt8) return look_up<Instances<kInt8, DType::kE4M3, true>>(instance);
  if (summing == kInt8Throughout) return look_up<Instances<kInt8Throughout, DType::kE4M3, true>>(instance);
  return look_up<Instances<kE4M3, DType::kE4M3, true>>(instance);
}

}  // namespace octad::cuda::sm90
