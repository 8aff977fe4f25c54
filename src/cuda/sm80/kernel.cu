// The instances of the tiled kernel for plain 8-bit codes.
#include <utility>

#include "cuda/sm80/kernel.cuh"

namespace octad::cuda::sm80 {
namespace {

template <int... kInstances>
Kernel look_up(int instance, std::integer_sequence<int, kInstances...>) {
  return std::array{tiled_product<Geometry<kInstances, PairOf<kTiles[kInstances].operands>>>...}.at(instance);
}

}  // namespace

Kernel tiled_kernel(int instance) { return look_up(instance, std::make_integer_sequence<int, kFirstWithUnits>()); }

}  // namespace octad::cuda::sm80
