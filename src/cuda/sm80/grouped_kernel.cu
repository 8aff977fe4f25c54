// The instances of the grouped kernel for plain codes and floats.
#include <utility>

#include "cuda/sm80/kernel.cuh"

namespace octad::cuda::sm80 {
namespace {

template <int... kInstances>
GroupedKernel look_up(int instance, std::integer_sequence<int, kInstances...>) {
  return std::array{grouped_product<Geometry<kInstances, PairOf<kGroupedTiles[kInstances].operands>, true>>...}.at(
      instance);
}

}  // namespace

GroupedKernel grouped_kernel(int instance) {
  return look_up(instance, std::make_integer_sequence<int, first_with_units(kGroupedTiles)>());
}

}  // namespace octad::cuda::sm80
