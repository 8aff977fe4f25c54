// The weight-only kernels for MXFP8 weights that are not packed.
#include "cuda/sm90/weight_only/kernel.cuh"

namespace octad::cuda::sm90 {

Kernel mx_kernel(int instance, Summing summing) {
  return summing == Summing::kMxCodes
             ? look_up<WeightOnlyInstances<Summing::kMxCodes, DType::kBFloat16, false>>(instance)
             : look_up<WeightOnlyInstances<Summing::kDecodingMx, DType::kBFloat16, false>>(instance);
}

}  // namespace octad::cuda::sm90
