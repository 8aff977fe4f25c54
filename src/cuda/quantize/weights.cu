// Quantizing weights: a team of threads takes a block through the steps of formats/weight_quantization.h.
//
// The file is compiled without contraction, so that those steps round as they do on a CPU.
#include <algorithm>
#include <bit>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/quantize/tiling.h"

namespace octad::cuda {
namespace {

constexpr int kMostLanes = 512;
constexpr int64_t kElementsPerLane = 8;

// Neighbouring threads: a power of two of them up to a warp, or the whole block.
struct Team {
  int lane;
  int lanes;

  __device__ uint32_t max(uint32_t value) const {
    return reduce(value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
  }

  __device__ uint64_t sum(uint64_t value) const {
    return reduce(value, [](uint64_t a, uint64_t b) { return a + b; });
  }

  template <class T, class Combine>
  __device__ __forceinline__ T reduce(T value, const Combine& combine) const {
    for (int distance = 1; distance < min(lanes, kWarpLanes); distance *= 2) {
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    }
    if (lanes <= kWarpLanes) return value;
    __shared__ T of_warps[kMostLanes / kWarpLanes];
    if (lane % kWarpLanes == 0) of_warps[lane / kWarpLanes] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < lanes / kWarpLanes; ++warp) value = combine(value, of_warps[warp]);
    __syncthreads();  // The next reduction writes the same memory.
    return value;
  }
};

struct Params {
  Tiling tiling;
  int lanes;
  WeightQuantization q;
};

__global__ void __launch_bounds__(kMostLanes) quantize_blocks(const __grid_constant__ Params p) {
  const auto [batch, down, across] = p.tiling.cell(blockIdx.x, threadIdx.x / p.lanes);
  p.q.quantize_block(batch, down, across, Team{static_cast<int>(threadIdx.x % p.lanes), p.lanes});
}

__global__ void reset_global_scales(const __grid_constant__ Params p) {
  const uint32_t batch = p.tiling.cell(blockIdx.x, threadIdx.x).col;
  if (batch < p.q.x.batches) *p.q.found_global_scale(batch) = WeightRule::global_scale(0);
}

// A warp takes a row. The scale grows with the largest magnitude, and is positive, so the largest bits are the result.
__global__ void raise_global_scales(const __grid_constant__ Params p) {
  const auto [batch, row, unused] = p.tiling.cell(blockIdx.x, threadIdx.x / kWarpLanes);
  if (row >= p.q.x.rows) return;
  const Matrix x = p.q.x[batch];
  const uint32_t lane = threadIdx.x % kWarpLanes;
  uint32_t amax_bits = 0;
  for (int64_t col = lane; col < x.cols; col += kWarpLanes) {
    amax_bits = max(amax_bits, WeightRule::finite_magnitude_bits(x.load(row, col)));
  }
  const float scale = WeightRule::global_scale(__reduce_max_sync(~0U, amax_bits));
  if (lane == 0) atomicMax(reinterpret_cast<uint32_t*>(p.q.found_global_scale(batch)), float_bits(scale));
}

}  // namespace

void quantize(int device, const WeightQuantization& quantization, const Context& context) {
  const DeviceGuard guard(device);
  const auto run = [&](void (*kernel)(Params), int64_t batches, int64_t rows, int64_t cols, int lanes) {
    if (batches == 0 || rows == 0 || cols == 0) return;
    const Tiling tiling(batches, rows, cols, lanes);
    launch(kernel, {tiling.blocks(), tiling.threads()}, Params{tiling, lanes, quantization}, queue_of(device, context));
  };
  if (quantization.finds_global_scale) {
    run(reset_global_scales, 1, 1, quantization.x.batches, 1);
    run(raise_global_scales, quantization.x.batches, quantization.x.rows, 1, kWarpLanes);
  }
  const int64_t wanted = std::min<int64_t>(quantization.block(0, 0, 0).count() / kElementsPerLane, kMostLanes);
  const ScaleGrid& grid = quantization.out.scales;
  run(quantize_blocks, quantization.grids(), grid.rows, grid.cols,
      static_cast<int>(std::bit_ceil(static_cast<uint32_t>(wanted))));
}

}  // namespace octad::cuda
