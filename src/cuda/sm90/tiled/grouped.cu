// The tiled kernels for grouped products.
#include "cuda/sm90/tiled/kernel.cuh"

namespace octad::cuda::sm90 {

Kernel grouped_tiled_kernel(int instance, Summing summing) {
  using enum Summing;
  switch (summing) {
    case kE4M3: return look_up<TiledInstances<kE4M3, true>>(instance);
    case kInt8Throughout: return look_up<TiledInstances<kInt8Throughout, true>>(instance);
    case kInt8: return look_up<TiledInstances<kInt8, true>>(instance);
    case kE4M3Finely: return look_up<TiledInstances<kE4M3Finely, true>>(instance);
    case kInt8Finely: return look_up<TiledInstances<kInt8Finely, true>>(instance);
    case kFloat16: return look_up<TiledInstances<kFloat16, true>>(instance);
    default: return look_up<TiledInstances<kBFloat16, true>>(instance);
  }
}

}  // namespace octad::cuda::sm90
