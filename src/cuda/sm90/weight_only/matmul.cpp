#include "cuda/sm90/matmul.h"

#include "cuda/sm90/launch.h"

namespace octad::cuda::sm90 {
namespace {

Summing summing_of(const GroupedWeights& w, bool batch_invariant) {
  using enum Summing;
  const bool is_coarse = w.group_cols >= kBlockSize;
  const bool may_scale_sums = is_coarse && !batch_invariant && w.scale_dtype != DType::kUInt8;
  switch (w.coding) {
    case Coding::kUInt4: return may_scale_sums ? kScalingUInt4 : is_coarse ? kDecodingUInt4 : kDecodingUInt4Finely;
    case Coding::kUInt8: return may_scale_sums ? kScalingUInt8 : kDecodingUInt8;
    case Coding::kE4M3: return may_scale_sums ? kScalingE4M3 : kDecodingE4M3;
    default: return kDecodingE2M1;
  }
}

}  // namespace

Problem problem_of(const WeightOnlyProduct& product, bool batch_invariant) {
  return {.m = static_cast<int>(product.out.rows),
          .n = static_cast<int>(product.out.cols),
          .k = static_cast<int>(product.w.cols),
          .has_packed_weights = true,
          .has_tma_output = has_tma_output(product.out),
          .batch_invariant = batch_invariant,
          .summing = summing_of(product.w, batch_invariant),
          .row_bytes = gpu_fragments::Layout(product.w).unit_bytes / gpu_fragments::kUnitRows};
}

KernelParams operand_params(const WeightOnlyProduct& product, const Plan& plan) {
  KernelParams params = common_params(plan, product.w.cols, product.bias, product.out);
  params.packed_weights = static_cast<const uint8_t*>(product.w.data);
  params.fragments = gpu_fragments::Layout(product.w);
  params.padded_rows = params.fragments.padded_rows;
  params.scale_dtype = product.w.scale_dtype;
  return params;
}

void run(const WeightOnlyProduct& product, const Plan& plan, const Context& context) {
  KernelParams params = operand_params(product, plan);
  make_code_maps(params.token_maps, product.a, plan.tile().tokens);
  if (plan.stores_by_tma) params.output_map = output_map_of(product.out, plan);
  launch_plan(plan, product.a.dtype, params, context.stream);
}

}  // namespace octad::cuda::sm90
