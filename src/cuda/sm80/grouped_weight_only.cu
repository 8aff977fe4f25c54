// The instances of the grouped kernel for weight-only layers.
#include <utility>

#include "cuda/sm80/kernel.cuh"

namespace octad::cuda::sm80 {
namespace {

constexpr int kFirst = first_with_units(kGroupedTiles);

template <DType kType, int... kIndices>
GroupedKernel look_up(int instance, std::integer_sequence<int, kIndices...>) {
  return std::array{grouped_product<Geometry<kFirst + kIndices, DecodedPair<kType>, true>>...}.at(instance - kFirst);
}

}  // namespace

GroupedKernel grouped_weight_only_kernel(int instance, DType tokens) {
  const std::make_integer_sequence<int, kGroupedTiles.size() - kFirst> indices;
  return tokens == DType::kFloat16 ? look_up<DType::kFloat16>(instance, indices)
                                   : look_up<DType::kBFloat16>(instance, indices);
}

}  // namespace octad::cuda::sm80
