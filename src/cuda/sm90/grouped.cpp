// Grouped products on Hopper: the dense parameters of the first expert, and the way from there to the others.
#include <climits>

#include "cuda/alignment.h"
#include "cuda/sm90/launch.h"
#include "cuda/sm90/matmul.h"

namespace octad::cuda::sm90 {
namespace {

bool is_unpacked(const ExpertWeights& w) { return !w.is_weight_only && w.matrix.packing == Packing::kStrided; }

int64_t row_bytes(const Matrix& matrix) { return matrix.row_stride * matrix.element_bytes(); }

// TMA sees unpacked weights as one tall matrix, in which the experts start this many rows apart.
int64_t rows_per_expert(const ExpertWeights& w) {
  return w.experts == 1 ? 0 : w.stride_bytes / row_bytes(w.matrix.values);
}

Matrix all_weights(const ExpertWeights& w) {
  return ExpertWeights::rows_of(w.matrix.values, 0, (w.experts - 1) * rows_per_expert(w) + w.n());
}

KernelParams dense_params(const GroupedProduct& product, const Plan& plan) {
  if (product.w.is_weight_only) return operand_params(weight_only_form(product), plan);
  if (!has_float_weights(product)) return operand_params(dense_form(product), plan);
  return common_params(plan, product.w.k() * 2, product.w.bias(0), product.out);
}

}  // namespace

std::string_view obstacle(const GroupedProduct& product) {
  const ExpertWeights& w = product.w;
  if (!has_tma_output(product.out)) return "TMA needs 16-bit output rows that start and end at multiples of 16 bytes";
  if (product.a.values.dtype == DType::kFloat32) return "the activations are float32";
  if (w.is_weight_only) return {};
  if (!has_float_weights(product)) {
    if (const std::string_view reason = obstacle(dense_form(product)); !reason.empty()) return reason;
    if (!has_near_scales(product.a)) return "the activations' scales lie too far apart";
  } else if (w.k() == 0 || w.k() > INT_MAX / 4) {
    return "K is 0, or at least 2^29";
  }
  if (!is_unpacked(w)) return {};
  const bool is_tall_matrix = is_tma_addressable(w.matrix.values) && w.stride_bytes % row_bytes(w.matrix.values) == 0 &&
                              is_tma_addressable(all_weights(w)) && all_weights(w).rows < INT_MAX / 2;
  return is_tall_matrix ? "" : "TMA needs contiguous weight rows, evenly spaced at multiples of 16 bytes";
}

Problem problem_of(const GroupedProduct& product, bool batch_invariant) {
  if (product.w.is_weight_only) return problem_of(weight_only_form(product), batch_invariant);
  if (!has_float_weights(product)) return problem_of(dense_form(product), batch_invariant);
  return {.n = static_cast<int>(product.w.n()),
          .k = static_cast<int>(product.w.k() * 2),
          .summing = product.a.values.dtype == DType::kFloat16 ? Summing::kFloat16 : Summing::kBFloat16};
}

void run(const GroupedProduct& product, const Plan& plan, const Bundles& bundles, bool are_listed_early, void* stream) {
  const ExpertWeights& w = product.w;
  const int tokens = plan.tile().tokens;
  KernelParams params = dense_params(product, plan);
  params.reads_weights_once = Spread::of(product.groups).usual_rows <= std::min(4 * tokens, 512);
  params.has_scale_runs = params.has_scale_runs && product.extra_scales_stride % 4 == 0;
  params.experts = {.order = {bundles, ceil_div(w.n(), plan.rows * plan.cluster_blocks()), plan.band_tokens},
                    .are_listed_early = are_listed_early,
                    .weight_rows = is_unpacked(w) ? static_cast<int>(rows_per_expert(w)) : 0,
                    .weight_bytes = w.stride_bytes,
                    .weight_scale_bytes = w.scales_stride * 4,
                    .token_scale_bytes = product.extra_scales_stride * 4,
                    .bias_bytes = row_bytes(w.biases)};
  const GroupedProduct loaded = has_float_weights(product) ? in_bytes(product) : product;
  if (is_unpacked(w)) params.weight_maps.whole = make_tensor_map(all_weights(loaded.w), plan.rows, kBlockSize);
  const Matrix& a = loaded.a.values;
  if (plan.tile().family != Family::kDecode) {
    params.token_maps.whole =
        make_tensor_map(a, w.is_weight_only ? tokens : tokens / kBoxesPerBundle, kBlockSize / a.element_bytes());
  }
  if (plan.stores_by_tma) params.output_map = output_map_of(product.out, plan);
  launch_plan(plan, product.a.values.dtype, params, stream);
}

}  // namespace octad::cuda::sm90
