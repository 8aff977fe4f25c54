#include "cuda/sm90/matmul.h"

#include <algorithm>

#include "cuda/alignment.h"
#include "cuda/runtime.h"
#include "cuda/sm90/params.h"
#include "cuda/staging.h"
#include "cuda/tensor_map.h"

namespace octad::cuda::sm90 {
namespace {

Kernel kernel_of(int instance, DType activations) {
  return kTiles.at(instance).family == Family::kDecode ? decode_kernel(instance, activations) : tiled_kernel(instance);
}

int count_resident_clusters(const void* kernel, int cluster_blocks, int shared_bytes) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(cluster_blocks), dim3(kWarpgroupThreads), static_cast<size_t>(shared_bytes), nullptr, &attribute, 1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "count the clusters that fit");
  return clusters;
}

Input input_of(const ScaledMatrix& a) {
  // The kernels step from one token's scale to the next by a 32-bit count of bytes.
  const bool has_near_scales = a.scales.row_stride < int64_t{1} << 30;
  if (a.is_quantized()) return is_tma_addressable(a.values) && has_near_scales ? Input::kCodes : Input::kStaged;
  return a.values.element_bytes() == 2 && has_aligned_rows(a.values, 16) ? Input::kFusableFloats : Input::kStaged;
}

// TMA writes whole pieces of 16 bytes, so rows must end on one too.
bool has_tma_output(const Product& product) {
  return product.out.element_bytes() == 2 && is_tma_addressable(product.out) && product.n() % 8 == 0;
}

KernelParams params_of(const Product& product, const Rolling& rolling, const Plan& plan) {
  const int tokens = plan.tile().tokens;
  const int token_parts = plan.sharing == Sharing::kTokens ? 2 : 1;
  const int weight_parts = plan.sharing == Sharing::kWeights ? 2 : 1;
  KernelParams params{};
  params.product = product;
  params.rolling = rolling;
  params.k_blocks = static_cast<int>(product.w.scales.cols);
  params.rows = plan.rows;
  params.splits = plan.splits;
  params.k_blocks_per_split = params.k_blocks / plan.splits;
  params.inverse_splits = ceil_div(1U << 16, plan.splits);
  params.has_tma_output = has_tma_output(product);
  params.stages = plan.stages;
  params.sharing = plan.sharing;
  params.is_persistent = plan.is_persistent;
  params.token_units = static_cast<int>(ceil_div(product.m(), int64_t{tokens} * weight_parts));
  params.row_units = static_cast<int>(ceil_div(product.n(), int64_t{plan.rows} * token_parts));
  params.band_units = std::min(plan.band_tokens / (tokens * weight_parts), params.token_units);
  params.reads_weights_once = params.token_units == 1 && plan.hint != 2;
  params.hint = plan.hint;
  params.order = plan.order;
  if (product.w.packing == Packing::kStrided) {
    params.weight_map = make_tensor_map(product.w.values, plan.rows / weight_parts, kBlockSize);
  }
  if (plan.tile().family == Family::kDecode) return params;
  params.token_map = make_tensor_map(product.a.values, tokens / token_parts, kBlockSize);
  if (params.has_tma_output && plan.splits == 1) {
    params.output_map = make_tensor_map(product.out, kFragmentRows, TiledLayout{tokens, plan.rows}.box_cols());
  }
  return params;
}

}  // namespace

void load_kernels(DeviceProperties& device) {
  const int most_shared_bytes = device.shared_bytes_per_sm - kReservedSharedBytesPerBlock;
  for (int instance = 0; instance < static_cast<int>(kTiles.size()); ++instance) {
    for (const DType activations : {DType::kE4M3, DType::kFloat16, DType::kBFloat16}) {
      check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel_of(instance, activations)),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
            "load the Hopper kernels");
    }
  }
  device.resident_clusters[1] = device.sm_count;
  for (int size = 2; size <= kMaxClusterBlocks; ++size) {
    device.resident_clusters.at(size) =
        count_resident_clusters(reinterpret_cast<const void*>(kernel_of(0, DType::kE4M3)), size, most_shared_bytes);
  }
}

std::string_view obstacle(const Product& product) {
  if (!product.a.is_quantized() && !product.quantize_a) return "the activations are not quantized";
  if (product.k() == 0) return "K is 0";
  if (product.w.block_rows != kBlockSize) return "the weights have scales for each row";
  if (product.w.packing == Packing::kStrided && !is_tma_addressable(product.w.values)) {
    return "TMA needs contiguous weight rows that start at multiples of 16 bytes";
  }
  return {};
}

Problem problem_of(const Product& product, bool batch_invariant) {
  return {.m = static_cast<int>(product.m()),
          .n = static_cast<int>(product.n()),
          .k = static_cast<int>(product.k()),
          .input = input_of(product.a),
          .has_packed_weights = product.w.packing == Packing::kGpuTiles,
          .has_tma_output = has_tma_output(product),
          .batch_invariant = batch_invariant};
}

void run(const Product& product, const Plan& plan, const Context& context) {
  const Queue queue{context.stream, true};
  Product ready = product;
  Rolling rolling{};
  if (plan.stages_input) {
    const int64_t rows = plan.tile().rolls ? plan.head_tokens : product.m();
    const Staged staged = stage_activations(product.a, rows, context.workspace, queue);
    ready.a = staged.a;
    rolling = {product.a.values, plan.head_tokens, staged.counters};
  }
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = plan.threads(),
                          .shared_bytes = plan.shared_bytes(),
                          .cluster_blocks = plan.cluster_blocks(),
                          .starts_early = plan.hint != 1};
  launch(kernel_of(plan.instance, ready.a.values.dtype), shape, params_of(ready, rolling, plan), queue);
}

}  // namespace octad::cuda::sm90
