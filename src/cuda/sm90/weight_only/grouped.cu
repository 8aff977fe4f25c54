// The weight-only kernels for grouped products.
#include "cuda/sm90/weight_only/kernel.cuh"

namespace octad::cuda::sm90 {

template Kernel weight_only_kernel<DType::kFloat16, true>(int, Summing);
template Kernel weight_only_kernel<DType::kBFloat16, true>(int, Summing);

}  // namespace octad::cuda::sm90
