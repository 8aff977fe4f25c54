#include "cuda/sm90/matmul.h"

#include <algorithm>
#include <bit>

#include "cuda/alignment.h"
#include "cuda/sm90/launch.h"
#include "cuda/staging.h"
#include "cuda/tensor_map.h"
#include "formats/gpu_tiles.h"

namespace octad::cuda::sm90 {
namespace {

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

}  // namespace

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
          .has_tma_output = has_tma_output(product.out),
          .batch_invariant = batch_invariant,
          .summing = summing_of(product),
          .has_final_scales = token_blocks(product).is_final || weight_blocks(product).is_final};
}

KernelParams operand_params(const Product& product, const Plan& plan) {
  const Blocks a = token_blocks(product);
  const Blocks w = weight_blocks(product);
  const bool is_packed = product.w.packing == Packing::kGpuTiles;
  KernelParams params = common_params(plan, product.k(), product.bias, product.out);
  params.stages_in_flight = std::min(DecodeLayout::stages_in_flight(plan.rows), plan.stages);
  params.has_scale_runs = has_scale_runs(product.a, plan.stages_input);
  params.has_loop_scales = !a.is_final || !w.is_final;
  params.has_final_scales = plan.has_final_scales;
  params.runs = static_cast<uint8_t>(kBlockSize / std::min(a.run_terms(), w.run_terms()));
  params.packed_weights = is_packed ? static_cast<const uint8_t*>(product.w.values.data) : nullptr;
  params.padded_rows = static_cast<int>(round_up(product.n(), gpu_tiles::kRowMultiple));
  params.token_scales = source_of(product.a, !a.is_final);
  params.weight_scales = source_of(product.w, !w.is_final);
  params.final_token_scales = source_of(product.a, a.is_final);
  params.final_weight_scales = source_of(product.w, w.is_final);
  params.a = product.a;
  return params;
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
  KernelParams params = operand_params(ready, plan);
  params.rolling = rolling;
  if (params.packed_weights == nullptr) {
    make_code_maps(params.weight_maps, ready.w.values, plan.rows / (plan.sharing == Sharing::kWeights ? 2 : 1));
  }
  if (plan.tile().family != Family::kDecode) {
    make_code_maps(params.token_maps, ready.a.values, plan.tile().tokens / (plan.sharing == Sharing::kTokens ? 2 : 1));
  }
  if (plan.stores_by_tma) params.output_map = output_map_of(ready.out, plan);
  launch_plan(plan, ready.a.values.dtype, params, context.stream);
}

}  // namespace octad::cuda::sm90
