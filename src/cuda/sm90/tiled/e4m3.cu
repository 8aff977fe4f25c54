// The tiled kernels for E4M3 codes.
#include "cuda/sm90/tiled/kernel.cuh"

namespace octad::cuda::sm90 {

template Kernel tiled_kernel<Summing::kE4M3>(int);
template Kernel tiled_kernel<Summing::kE4M3Finely>(int);

}  // namespace octad::cuda::sm90
