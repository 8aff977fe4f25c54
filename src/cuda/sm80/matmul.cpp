#include "cuda/sm80/matmul.h"

#include <algorithm>

#include "cuda/quantize/repack.h"
#include "cuda/sm80/general.h"
#include "cuda/sm80/params.h"
#include "cuda/sm80/plan.h"

namespace octad::cuda::sm80 {
namespace {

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

// What follows is the same for both kinds of product.

template <class AnyProduct>
size_t padding_bytes(const AnyProduct& product) {
  const Matrix tokens = Task(product).product.a.values;
  if (!obstacle(product).empty() || has_whole_chunks(tokens)) return 0;
  const Matrix copy = padded(tokens, nullptr);
  return copy.rows * copy.cols * copy.element_bytes();
}

void run_tiled(const Task& task, const Problem& problem, int instance, void* workspace, const Queue& queue) {
  const Product& product = task.product;
  const Tile& tile = kTiles.at(instance);
  KernelParams params = params_of(task, run_terms(problem, tile));
  params.order = order_of(product, tile);
  if (!has_whole_chunks(product.a.values)) {
    params.product.a.values = padded(product.a.values, workspace);
    launch_gather_columns(product.a.values, {product.a.values.cols}, params.product.a.values, queue);
  }
  const Kernel kernel =
      tile.has_units() ? weight_only_kernel(instance, product.a.values.dtype) : tiled_kernel(instance);
  launch_tile(kernel, tile, count_blocks(problem, tile), params, queue);
}

template <class AnyProduct>
void run_best(const AnyProduct& product, const DeviceProperties& device, const Context& context, const Queue& queue) {
  if (!obstacle(product).empty()) return launch_general(product, queue);
  run(product, choose_instance(problem_of(product, context.batch_invariant), device), context.workspace, queue);
}

template <class AnyProduct>
std::string explain_best(const AnyProduct& product, const DeviceProperties& device, bool batch_invariant) {
  if (const std::string_view reason = obstacle(product); !reason.empty()) {
    return "sm80 general: mma.sync, because " + std::string(reason);
  }
  return "sm80 tiled: mma.sync, " + describe(kTiles.at(choose_instance(problem_of(product, batch_invariant), device))) +
         (padding_bytes(product) == 0 ? "" : "; activations rearranged first") + "; the least estimated time of the " +
         (batch_invariant ? "batch-invariant" : "legal") + " tiles";
}

}  // namespace

size_t workspace_bytes(const Product& product, const DeviceProperties& /*device*/, bool /*batch_invariant*/) {
  return padding_bytes(product);
}

size_t workspace_bytes(const WeightOnlyProduct& product, const DeviceProperties& /*device*/, bool /*batch_invariant*/) {
  return padding_bytes(product);
}

void run(const Product& product, int instance, void* workspace, const Queue& queue) {
  run_tiled(Task(product), problem_of(product, false), instance, workspace, queue);
}

void run(const WeightOnlyProduct& product, int instance, void* workspace, const Queue& queue) {
  run_tiled(Task(product), problem_of(product, false), instance, workspace, queue);
}

void matmul(const Product& product, const DeviceProperties& device, const Context& context, const Queue& queue) {
  run_best(product, device, context, queue);
}

void matmul(const WeightOnlyProduct& product, const DeviceProperties& device, const Context& context,
            const Queue& queue) {
  run_best(product, device, context, queue);
}

std::string explain(const Product& product, const DeviceProperties& device, bool batch_invariant) {
  return explain_best(product, device, batch_invariant);
}

std::string explain(const WeightOnlyProduct& product, const DeviceProperties& device, bool batch_invariant) {
  return explain_best(product, device, batch_invariant);
}

}  // namespace octad::cuda::sm80
