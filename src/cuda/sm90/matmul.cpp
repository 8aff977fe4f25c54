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

// Null if the tile is not compiled for that.
Kernel kernel_of(int instance, Summing summing, DType activations) {
  if (kTiles.at(instance).family == Family::kDecode) return decode_kernel(instance, summing, activations);
  switch (summing) {
    case Summing::kE4M3: return tiled_kernel<Summing::kE4M3>(instance);
    case Summing::kInt8Throughout: return tiled_kernel<Summing::kInt8Throughout>(instance);
    case Summing::kInt8: return tiled_kernel<Summing::kInt8>(instance);
    case Summing::kE4M3Finely: return tiled_kernel<Summing::kE4M3Finely>(instance);
    default: return tiled_kernel<Summing::kInt8Finely>(instance);
  }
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

// An operand's blocks, as they meet the stages of 128 terms.
struct Blocks {
  int rows;
  int cols;
  /// Its scales do not change along K.
  bool is_final;

  Blocks(int block_rows, int block_cols, int64_t k)
      : rows(block_rows), cols(block_cols), is_final(block_cols >= k && block_cols != kBlockSize) {}

  // Kernels find a scale by shifts.
  [[nodiscard]] bool is_addressable() const {
    return (rows == kWholeExtent || std::has_single_bit(static_cast<unsigned>(rows))) &&
           (is_final ||
            (std::has_single_bit(static_cast<unsigned>(cols)) && run_terms() * TiledLayout::kFineRuns >= kBlockSize));
  }
  [[nodiscard]] int run_terms() const { return is_final ? kBlockSize : std::min(cols, kBlockSize); }
};

Blocks token_blocks(const Product& product) {
  if (product.quantize_a) return {product.activations.block_rows, product.activations.block_cols, product.k()};
  return {product.a.block_rows, product.a.block_cols, product.k()};
}

Blocks weight_blocks(const Product& product) { return {product.w.block_rows, product.w.block_cols, product.k()}; }

Summing summing_of(const Product& product) {
  const Blocks a = token_blocks(product);
  const Blocks w = weight_blocks(product);
  const bool is_int8 = product.w.values.dtype == DType::kInt8;
  if (is_int8 && a.is_final && w.is_final && product.k() <= kMostIntegerTerms) return Summing::kInt8Throughout;
  if ((a.is_final || a.cols == kBlockSize) && (w.is_final || (w.cols == kBlockSize && w.rows >= kBlockSize))) {
    return is_int8 ? Summing::kInt8 : Summing::kE4M3;
  }
  return is_int8 ? Summing::kInt8Finely : Summing::kE4M3Finely;
}

Input input_of(const Product& product) {
  const ScaledMatrix& a = product.a;
  const Blocks blocks = token_blocks(product);
  if (product.quantize_a) {
    const bool is_fusable = product.activations.rule == QuantizeRule{} && blocks.rows == 1 &&
                            blocks.cols == kBlockSize && summing_of(product) == Summing::kE4M3 &&
                            a.values.element_bytes() == 2 && has_aligned_rows(a.values, 16);
    return is_fusable ? Input::kFusableFloats : Input::kStaged;
  }
  if (!is_tma_addressable(a.values) || !has_near_scales(a)) return Input::kStaged;
  const bool is_scattered = !blocks.is_final && blocks.rows == 1 && a.scales.rows > 1 && a.scales.row_stride > 1;
  return is_scattered ? Input::kCodesWithScatteredScales : Input::kCodes;
}

// TMA writes whole pieces of 16 bytes, so rows must end on one too.
bool has_tma_output(const Product& product) {
  return product.out.element_bytes() == 2 && is_tma_addressable(product.out) && product.n() % 8 == 0;
}

ScaleSource source_of(const ScaledMatrix& q, bool has_data) {
  const auto shift = [](int extent) { return static_cast<uint8_t>(std::bit_width(static_cast<unsigned>(extent - 1))); };
  return {has_data ? static_cast<const char*>(q.scales.data) : nullptr,
          q.scales.col_stride * 4,
          static_cast<uint32_t>(q.scales.row_stride * 4),
          static_cast<int>(q.values.rows) - 1,
          shift(q.block_rows),
          shift(q.block_cols)};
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
  const auto k_blocks = static_cast<int>(ceil_div(product.k(), kBlockSize));
  const Blocks a = token_blocks(product);
  const Blocks w = weight_blocks(product);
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
      .has_loop_scales = !a.is_final || !w.is_final,
      .has_final_scales = plan.has_final_scales,
      .runs = static_cast<uint8_t>(kBlockSize / std::min(a.run_terms(), w.run_terms())),
      .packed_weights = is_packed ? static_cast<const uint8_t*>(product.w.values.data) : nullptr,
      .padded_rows = static_cast<int>(round_up(product.n(), gpu_tiles::kRowMultiple)),
      .bands = bands_of(product, tokens * weight_parts, plan.rows * token_parts, plan.band_tokens),
      .token_scales = source_of(product.a, !a.is_final),
      .weight_scales = source_of(product.w, !w.is_final),
      .a = product.a,
      .bias = product.bias,
      .out = product.out,
      .rolling = rolling,
      .final_token_scales = source_of(product.a, a.is_final),
      .final_weight_scales = source_of(product.w, w.is_final)};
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
    const auto load = [&](Summing summing, DType activations) {
      check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel_of(instance, summing, activations)),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
            "load the Hopper kernels");
    };
    for (int summing = 0; summing <= static_cast<int>(kTiles.at(instance).last_summing); ++summing) {
      load(static_cast<Summing>(summing), DType::kE4M3);
    }
    load(Summing::kE4M3, DType::kFloat16);
    load(Summing::kE4M3, DType::kBFloat16);
  }
  prepare_quantizer_for_products();
  device.resident_clusters[1] = device.sm_count;
  for (int size = 2; size <= kMaxClusterBlocks; ++size) {
    device.resident_clusters.at(size) = count_resident_clusters(
        reinterpret_cast<const void*>(kernel_of(0, Summing::kE4M3, DType::kE4M3)), size, most_shared_bytes);
  }
}

std::string_view obstacle(const Product& product) {
  if (!product.a.is_quantized() && !product.quantize_a) return "the activations are not quantized";
  if (product.k() == 0) return "K is 0";
  if (product.w.values.dtype == DType::kE4M3Fnuz) return "wgmma does not read e4m3fnuz";
  if (!token_blocks(product).is_addressable() || !weight_blocks(product).is_addressable()) {
    return "a block's extents are not powers of two, or it is narrower than 32";
  }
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
          .input = input_of(product),
          .has_packed_weights = product.w.packing == Packing::kGpuTiles,
          .has_tma_output = has_tma_output(product),
          .batch_invariant = batch_invariant,
          .summing = summing_of(product),
          .has_final_scales = token_blocks(product).is_final || weight_blocks(product).is_final};
}

void run(const Product& product, const Plan& plan, const Context& context) {
  const Queue queue{context.stream, true};
  Product ready = product;
  Rolling rolling{};
  if (plan.stages_input) {
    const Head head = plan.tile().rolls ? Head{plan.head_tokens, int64_t{plan.head_blocks} * kBlockSize} : Head{};
    const Staged staged = stage_activations(product, head, context.workspace, queue);
    ready.a = staged.a;
    rolling = {product.a.values, plan.head_tokens, plan.head_blocks, staged.counters};
  }
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = plan.threads(),
                          .shared_bytes = plan.shared_bytes(),
                          .cluster_blocks = plan.cluster_blocks(),
                          .starts_early = true};
  launch(kernel_of(plan.instance, plan.summing, ready.a.values.dtype), shape, params_of(ready, rolling, plan), queue);
}

}  // namespace octad::cuda::sm90
