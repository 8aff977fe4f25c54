#include "cuda/sm80/matmul.h"

#include <algorithm>

#include "cuda/sm80/general.h"
#include "cuda/sm80/params.h"
#include "cuda/sm80/plan.h"

namespace octad::cuda::sm80 {
namespace {

// The tiles in flight then form a patch that is about square.
constexpr int kBandTokens = 2048;

Matrix padded(const Matrix& values, void* workspace) {
  const int64_t cols = round_up(values.cols, kChunkBytes);
  return {workspace, values.dtype, values.rows, cols, cols};
}

TileOrder order_of(const Product& product, const Tile& tile) {
  const int64_t levels = ceil_div(product.m(), tile.block.tokens);
  const int64_t columns = ceil_div(product.n(), tile.block.rows);
  const int64_t height = std::min<int64_t>(kBandTokens / tile.block.tokens, levels);
  const int64_t last = (levels - 1) / height;
  return {static_cast<uint32_t>(last), Divisor(height * columns), Divisor(height), Divisor(levels - last * height)};
}

}  // namespace

size_t workspace_bytes(const Product& product, const DeviceProperties& /*device*/, bool /*batch_invariant*/) {
  if (!obstacle(product).empty() || has_whole_chunks(product.a.values)) return 0;
  const Matrix copy = padded(product.a.values, nullptr);
  return copy.rows * copy.cols * copy.element_bytes();
}

void run(const Product& product, int instance, void* workspace, const Queue& queue) {
  const Tile& tile = kTiles.at(instance);
  const Problem problem = problem_of(product, false);
  KernelParams params{.order = order_of(product, tile),
                      .run_terms = Divisor(run_terms(problem, tile)),
                      .token_block_cols = Divisor(product.a.block_cols),
                      .weight_block_cols = Divisor(product.w.block_cols),
                      .product = product};
  if (!has_whole_chunks(product.a.values)) {
    params.product.a.values = padded(product.a.values, workspace);
    launch_pad_rows(product.a.values, params.product.a.values, queue);
  }
  const Kernel kernel = tiled_kernel(instance);
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             tile.shared_bytes()),
        "load a kernel");
  launch(kernel,
         {.blocks = count_blocks(problem, tile), .threads = tile.threads(), .shared_bytes = tile.shared_bytes()},
         params, queue);
}

void matmul(const Product& product, const DeviceProperties& device, const Context& context, const Queue& queue) {
  if (!obstacle(product).empty()) return launch_general(product, queue);
  run(product, choose_instance(problem_of(product, context.batch_invariant), device), context.workspace, queue);
}

std::string explain(const Product& product, const DeviceProperties& device, bool batch_invariant) {
  if (const std::string_view reason = obstacle(product); !reason.empty()) {
    return "sm80 general: mma.sync, because " + std::string(reason);
  }
  return "sm80 tiled: mma.sync, " + describe(kTiles.at(choose_instance(problem_of(product, batch_invariant), device))) +
         (has_whole_chunks(product.a.values) ? "" : "; activations rearranged first") +
         "; the least estimated time of the " + (batch_invariant ? "batch-invariant" : "legal") + " tiles";
}

}  // namespace octad::cuda::sm80
