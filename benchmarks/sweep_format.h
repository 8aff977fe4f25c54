// The text that sweep_plans writes and fit_cost_model reads: the device's properties on the first line, then a line
// `M N K KIND MICROSECONDS PLAN` for each timing.
#pragma once

#include <istream>
#include <ostream>
#include <string>

#include "cuda/sm90/plan.h"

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

/// A `layer` has bf16 activations and packed weights; a `product` has codes with row-major scales, and plain weights.
inline std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  return out << problem.m << ' ' << problem.n << ' ' << problem.k
             << (problem.has_packed_weights ? " layer" : " product");
}

inline std::istream& operator>>(std::istream& in, Problem& problem) {
  std::string kind;
  in >> problem.m >> problem.n >> problem.k >> kind;
  if (kind != "layer" && kind != "product") in.setstate(std::ios::failbit);
  problem.has_packed_weights = kind == "layer";
  problem.has_tma_output = problem.n % 8 == 0;
  const Input codes = problem.m > 1 && problem.k > kBlockSize ? Input::kCodesWithScatteredScales : Input::kCodes;
  problem.input = problem.has_packed_weights ? Input::kFusableFloats : codes;
  return in;
}

inline std::string label(const Plan& plan) { return describe(plan) + (plan.stages_input ? ", staged" : ""); }

}  // namespace sm90
}  // namespace octad::cuda
