// The tiled mma.sync product.
//
// A block computes one tile of tokens by weight rows. Its threads copy both operands through a ring in shared memory
// (loader.cuh), and its warps each multiply a part of the tile (multiplier.cuh). Where tiles must be small to keep
// every SM busy, warps also split each stage along K, and add their sums in a fixed order (epilogue.cuh). Blocks
// exchange nothing. They are not persistent: with large tiles that gains a few percent on an H100, but loses a third
// where several blocks share an SM.
#pragma once

#include "cuda/sm80/epilogue.cuh"
#include "cuda/sm80/multiplier.cuh"
#include "cuda/sm80/schedule.cuh"

namespace octad::cuda::sm80 {

template <class G>
__device__ __forceinline__ Origin origin_of(const TileOrder& order) {
  const auto [band, within] = order.tiles_per_band.divide(blockIdx.x);
  const auto [column, level] = band == order.last_band ? order.last_height.divide(within) : order.height.divide(within);
  return {static_cast<int>((band * order.height.value() + level) * G::kTokens), static_cast<int>(column * G::kRows)};
}

template <class G>
__device__ __forceinline__ void compute_tile(const KernelParams& p, const Origin& origin) {
  using Total = std::conditional_t<G::kScalesLast, int, float>;
  extern __shared__ __align__(128) char shared[];
  Loader<G> loader(p, origin, static_cast<uint32_t>(__cvta_generic_to_shared(shared)));
  WeightReader<G> reader(p.units, origin.row);
  const Epilogue<G> epilogue(p.product, origin, shared);
  ptx::wait_for_copies<Loader<G>::kGroupsAtStart - 1>();
  __syncthreads();

  typename G::template Quads<Total> totals{};
  // The usual runs get a loop of their own, in which no step has to ask whether it ends one.
  if (!G::kHasRuns || p.run_terms.value() == G::kSteps * kStepTerms) {
    multiply_tile<G, true, Total>(totals, p, loader, reader, shared);
  } else if constexpr (G::kHasRuns) {
    multiply_tile<G, false, Total>(totals, p, loader, reader, shared);
  }
  // The stages beyond K are still being cleared, and a wait would miss the part of the last that is in no group yet.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  if constexpr (G::kSplits > 1) add_splits<G, Total>(totals, shared);
  if constexpr (G::kHasUnits) reader.finish(totals, shared);
  epilogue.template store<Total>(totals);
}

template <class G>
__global__ void __launch_bounds__(G::kThreads, G::kBlocksPerSm) tiled_product(const __grid_constant__ KernelParams p) {
  compute_tile<G>(p, origin_of<G>(p.order));
}

template <class G>
__global__ void __launch_bounds__(G::kThreads, G::kBlocksPerSm)
    grouped_product(const __grid_constant__ GroupedParams p) {
  for_each_tile(p.experts, p.dense.units, [&](const Product& product, const Units& units, int column) {
    KernelParams own = p.dense;
    own.product = product;
    own.units = units;
    compute_tile<G>(own, {0, column * G::kRows});
  });
}

}  // namespace octad::cuda::sm80
