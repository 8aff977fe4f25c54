// A random weight-only product on a GPU, as the kernels take it.
#pragma once

#include <string>

#include "formats/weight_only.h"
#include "support/gpu_product.h"

namespace octad::test {

struct WeightOnlyCase {
  int m;
  int n;
  int k;
  DType input;
  DType output;
  Coding coding;
  int group_cols;
  DType scale_dtype;
  bool has_zeros = false;
  bool has_bias = false;
  /// The scales are larger by this power of two.
  int exponent = 0;
};

std::string name(const WeightOnlyCase& c);

/// E4M3 scales come with global ones. The bound allows for rounded weights, unless they are exact in 16 bits.
class GpuWeightOnly : public GpuResult {
 public:
  explicit GpuWeightOnly(const WeightOnlyCase& c);

  [[nodiscard]] const WeightOnlyProduct& product() const { return product_; }

 private:
  WeightOnlyProduct product_;
};

}  // namespace octad::test
