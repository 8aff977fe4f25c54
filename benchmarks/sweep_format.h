// The text that sweep_plans writes and fit_cost_model reads: the device's properties on the first line, then a line
// `M N K KIND MICROSECONDS PLAN` for each timing.
#pragma once

#include <algorithm>
#include <array>
#include <istream>
#include <ostream>
#include <string>
#include <string_view>

#include "cuda/sm90/plan.h"
#include "formats/gpu_fragments.h"

namespace octad::cuda {

inline std::ostream& operator<<(std::ostream& out, const DeviceProperties& device) {
  out << device.capability << ' ' << device.sm_count << ' ' << device.shared_bytes_per_sm << ' '
      << device.memory_bytes_per_us;
  for (const int clusters : device.resident_clusters) out << ' ' << clusters;
  return out;
}

inline std::istream& operator>>(std::istream& in, DeviceProperties& device) {
  in >> device.capability >> device.sm_count >> device.shared_bytes_per_sm >> device.memory_bytes_per_us;
  for (int& clusters : device.resident_clusters) in >> clusters;
  return in;
}

namespace sm90 {

/// A layer has bf16 activations and packed weights; the others have codes with row-major scales, and plain weights.
struct Kind {
  std::string_view name;
  bool is_layer;
  DType codes;
  /// Of both operands; the activations' blocks have one row.
  int block_cols;
  int weight_block_rows;
  Summing summing;
  /// Of a weight-only layer.
  DType scale_dtype = DType::kFloat32;
  bool has_zeros = false;

  [[nodiscard]] GroupedWeights grouped(int n, int k) const {
    return {nullptr, n, k, coding_of(summing), block_cols, scale_dtype, has_zeros};
  }
};

constexpr std::array kKinds = std::to_array<Kind>({
    {"layer", true, DType::kE4M3, kBlockSize, kBlockSize, Summing::kE4M3},
    {"product", false, DType::kE4M3, kBlockSize, kBlockSize, Summing::kE4M3},
    {"fp8-rows", false, DType::kE4M3, kWholeExtent, 1, Summing::kE4M3},
    {"fp8-64x64", false, DType::kE4M3, 64, 64, Summing::kE4M3Finely},
    {"int8-rows", false, DType::kInt8, kWholeExtent, 1, Summing::kInt8Throughout},
    {"int8-blocks", false, DType::kInt8, kBlockSize, kBlockSize, Summing::kInt8},
    {"int4", true, DType::kInt8, kBlockSize, 1, Summing::kScalingUInt4, DType::kFloat32, true},
    {"int4-rounded", true, DType::kInt8, kBlockSize, 1, Summing::kDecodingUInt4, DType::kFloat32, true},
    {"int4-32", true, DType::kInt8, 32, 1, Summing::kDecodingUInt4Finely, DType::kFloat16, true},
    {"int8-weights", true, DType::kInt8, kWholeExtent, 1, Summing::kScalingUInt8},
    {"fp8-weights", true, DType::kE4M3, kWholeExtent, 1, Summing::kScalingE4M3},
    {"mxfp8", true, DType::kE4M3, 32, 1, Summing::kDecodingE4M3, DType::kUInt8},
    {"nvfp4", true, DType::kInt8, 16, 1, Summing::kDecodingE2M1, DType::kE4M3},
    {"mxfp8-product", false, DType::kE4M3, 32, 1, Summing::kDecodingMx, DType::kUInt8},
    {"mxfp8-codes", false, DType::kE4M3, 32, 1, Summing::kMxCodes, DType::kUInt8},
});

/// Of a problem that was read.
inline const Kind& kind_of(const Problem& problem) {
  return *std::ranges::find_if(kKinds, [&](const Kind& kind) {
    return kind.is_layer == problem.has_packed_weights && kind.summing == problem.summing &&
           (is_decoding(kind.summing) || (kind.block_cols == kWholeExtent) == problem.has_final_scales);
  });
}

inline std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  return out << problem.m << ' ' << problem.n << ' ' << problem.k << ' ' << kind_of(problem).name;
}

inline std::istream& operator>>(std::istream& in, Problem& problem) {
  std::string name;
  in >> problem.m >> problem.n >> problem.k >> name;
  const auto* kind = std::ranges::find(kKinds, name, &Kind::name);
  if (kind == kKinds.end()) {
    in.setstate(std::ios::failbit);
    return in;
  }
  problem = {problem.m, problem.n, problem.k};
  problem.has_packed_weights = kind->is_layer;
  problem.has_tma_output = problem.n % 8 == 0;
  problem.summing = kind->summing;
  if (is_decoding(kind->summing)) {
    problem.row_bytes =
        gpu_fragments::Layout(kind->grouped(problem.n, problem.k)).unit_bytes / gpu_fragments::kUnitRows;
    return in;
  }
  problem.has_final_scales = kind->block_cols == kWholeExtent;
  const Input codes = problem.m > 1 && problem.k > kind->block_cols ? Input::kCodesWithScatteredScales : Input::kCodes;
  problem.input = kind->is_layer ? Input::kFusableFloats : codes;
  return in;
}

inline std::string label(const Plan& plan) { return describe(plan) + (plan.stages_input ? ", staged" : ""); }

}  // namespace sm90
}  // namespace octad::cuda
