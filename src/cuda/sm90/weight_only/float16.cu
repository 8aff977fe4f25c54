// The weight-only kernels for float16 activations.
#include "cuda/sm90/weight_only/kernel.cuh"

namespace octad::cuda::sm90 {

template Kernel weight_only_kernel<DType::kFloat16>(int, Summing);

}  // namespace octad::cuda::sm90
