#include "cuda/sm90/matmul.h"

#include <algorithm>
#include <bit>

#include "cuda/alignment.h"
#include "cuda/runtime.h"
#include "cuda/sm90/params.h"
#include "cuda/staging.h"
#include "cuda/tensor_map.h"
#include "formats/gpu_tiles.h"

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

// The kernels step from one row of scales to the next by a 32-bit count of bytes.
bool has_near_scales(const ScaledMatrix& q) { return q.scales.row_stride < int64_t{1} << 30; }

Input input_of(const ScaledMatrix& a) {
  if (!a.is_quantized())
    return a.values.element_bytes() == 2 && has_aligned_rows(a.values, 16) ? Input::kFusableFloats : Input::kStaged;
  if (!is_tma_addressable(a.values) || !has_near_scales(a)) return Input::kStaged;
  const bool is_scattered = a.block_rows == 1 && a.scales.rows > 1 && a.scales.row_stride > 1;
  return is_scattered ? Input::kCodesWithScatteredScales : Input::kCodes;
}

// TMA writes whole pieces of 16 bytes, so rows must end on one too.
bool has_tma_output(const Product& product) {
  return product.out.element_bytes() == 2 && is_tma_addressable(product.out) && product.n() % 8 == 0;
}

ScaleSource source_of(const ScaledMatrix& q) {
  return {static_cast<const char*>(q.scales.data), q.scales.col_stride * 4,
          static_cast<uint32_t>(q.scales.row_stride * 4), static_cast<int>(q.values.rows) - 1,
          std::countr_zero(static_cast<unsigned>(q.block_rows))};
}

// Staged scales are padded.
bool has_scale_runs(const ScaledMatrix& a, bool is_staged) {
  const Matrix& scales = a.scales;
  return a.block_rows == 1 && scales.row_stride == 1 && is_aligned(scales.data, 16) && scales.col_stride % 4 == 0 &&
         (is_staged || scales.rows % 4 == 0);
}

Bands bands_of(const Product& product, int unit_tokens, int unit_rows, int band_tokens) {
  const auto levels = static_cast<uint32_t>(ceil_div(product.m(), unit_tokens));
  const auto columns = static_cast<uint32_t>(ceil_div(product.n(), unit_rows));
  const uint32_t height = std::min<uint32_t>(band_tokens / unit_tokens, levels);
  const uint32_t last = (levels - 1) / height;
  return {levels * columns, columns, last, Divisor(height * columns), Divisor(height), Divisor(levels - last * height)};
}

KernelParams params_of(const Product& product, const Rolling& rolling, const Plan& plan) {
  const int tokens = plan.tile().tokens;
  const int token_parts = plan.sharing == Sharing::kTokens ? 2 : 1;
  const int weight_parts = plan.sharing == Sharing::kWeights ? 2 : 1;
  const auto k_blocks = static_cast<int>(product.w.scales.cols);
  const bool is_packed = product.w.packing == Packing::kGpuTiles;
  KernelParams params{
      .k_blocks = k_blocks,
      .rows = plan.rows,
      .splits = plan.splits,
      .k_blocks_per_split = k_blocks / plan.splits,
      .inverse_splits = ceil_div(1U << 16, plan.splits),
      .stages = plan.stages,
      .stages_in_flight = std::min(ceil_div(DecodeLayout::kBytesInFlight, plan.rows * kBlockSize), plan.stages),
      .sharing = plan.sharing,
      .is_persistent = plan.is_persistent,
      .has_tma_output = has_tma_output(product),
      .reads_weights_once = product.m() <= int64_t{tokens} * weight_parts,
      .has_scale_runs = has_scale_runs(product.a, plan.stages_input),
      .packed_weights = is_packed ? static_cast<const uint8_t*>(product.w.values.data) : nullptr,
      .padded_rows = static_cast<int>(round_up(product.n(), gpu_tiles::kRowMultiple)),
      .bands = bands_of(product, tokens * weight_parts, plan.rows * token_parts, plan.band_tokens),
      .token_scales = source_of(product.a),
      .weight_scales = source_of(product.w),
      .a = product.a,
      .bias = product.bias,
      .out = product.out,
      .rolling = rolling};
  if (!is_packed) make_code_maps(params.weight_maps, product.w.values, plan.rows / weight_parts);
  if (plan.tile().family == Family::kDecode) return params;
  make_code_maps(params.token_maps, product.a.values, tokens / token_parts);
  if (params.has_tma_output && plan.splits == 1) {
    const TiledLayout layout{tokens, plan.rows};
    params.output_map = make_tensor_map(product.out, layout.strips_per_group() * kStripRows, layout.box_cols());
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
  prepare_quantizer_for_products();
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
  if (!has_near_scales(product.w)) return "the weights' scales lie too far apart";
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
                          .starts_early = true};
  launch(kernel_of(plan.instance, ready.a.values.dtype), shape, params_of(ready, rolling, plan), queue);
}

}  // namespace octad::cuda::sm90
