// The tiled kernels for int8 codes.
#include "cuda/sm90/tiled/kernel.cuh"

namespace octad::cuda::sm90 {

template Kernel tiled_kernel<Summing::kInt8Throughout>(int);
template Kernel tiled_kernel<Summing::kInt8>(int);
template Kernel tiled_kernel<Summing::kInt8Finely>(int);

}  // namespace octad::cuda::sm90
