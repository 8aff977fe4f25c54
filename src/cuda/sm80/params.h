// What the host hands to the tiled mma.sync kernel.
#pragma once

#include <cstdint>

#include "cuda/bundles.h"
#include "cuda/divisor.h"
#include "cuda/runtime.h"
#include "cuda/sm80/tiles.h"
#include "formats/gpu_fragments.h"
#include "formats/operands.h"

namespace octad::cuda::sm80 {

/// The tiles in flight then form a patch that is about square.
constexpr int kBandTokens = 2048;

/// Blocks are numbered down a band of tokens for each few weight rows, so that those in flight share their operands in
/// L2. The last band may be lower.
struct TileOrder {
  uint32_t last_band;
  Divisor tiles_per_band;
  Divisor height;
  Divisor last_height;
};

/// The weights of a weight-only product.
struct Units {
  const uint8_t* data;
  gpu_fragments::Layout layout;
  Coding coding;
  DType scale_dtype;
};

/// A product of either kind. With units, `product.w` has only the weights' extents and the width of their groups.
struct Task {
  explicit Task(const Product& plain) : product(plain) {}
  explicit Task(const WeightOnlyProduct& p)
      : product{{p.a, {}}, {{nullptr, DType::kUInt8, p.w.rows, p.w.cols}, {}, 1, p.w.group_cols}, p.bias, p.out},
        units{static_cast<const uint8_t*>(p.w.data), gpu_fragments::Layout(p.w), p.w.coding, p.w.scale_dtype} {}

  Product product;
  Units units{};
};

struct KernelParams {
  TileOrder order;
  /// Sums move to their totals at each multiple of this.
  Divisor run_terms;
  Divisor token_block_cols;
  Divisor weight_block_cols;
  /// Rows of `a`, and of unpacked weights, are contiguous, start at multiples of 16 bytes, and have zeros up to the
  /// next.
  Product product;
  Units units;
};

/// Leaves the order to be filled in.
inline KernelParams params_of(const Task& task, int run_terms) {
  return {.order = {},
          .run_terms = Divisor(run_terms),
          .token_block_cols = Divisor(task.product.a.block_cols),
          .weight_block_cols = Divisor(task.product.w.block_cols),
          .product = task.product,
          .units = task.units};
}

/// What a grouped product has beyond the task of its first expert.
struct Experts {
  BundleOrder order;
  /// Its `w.matrix` is that task's `w`.
  GroupedProduct product;
};

struct GroupedParams {
  KernelParams dense;
  Experts experts;
};

template <class Params>
void launch_tile(void (*kernel)(Params), const Tile& tile, int64_t blocks, const Params& params, const Queue& queue) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             tile.shared_bytes()),
        "load a kernel");
  launch(kernel, {.blocks = blocks, .threads = tile.threads(), .shared_bytes = tile.shared_bytes()}, params, queue);
}

using Kernel = void (*)(KernelParams);
using GroupedKernel = void (*)(GroupedParams);

/// By its index in `kTiles`.
Kernel tiled_kernel(int instance);
/// The same for tiles with units.
Kernel weight_only_kernel(int instance, DType tokens);
/// Those two for `kGroupedTiles`.
GroupedKernel grouped_kernel(int instance);
GroupedKernel grouped_weight_only_kernel(int instance, DType tokens);

}  // namespace octad::cuda::sm80
