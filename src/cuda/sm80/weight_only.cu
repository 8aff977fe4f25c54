// The instances of the tiled kernel for weight-only layers.
#include <utility>

#include "cuda/sm80/kernel.cuh"

namespace octad::cuda::sm80 {
namespace {

template <DType kType, int... kIndices>
Kernel look_up(int index, std::integer_sequence<int, kIndices...>) {
  return std::array{tiled_product<Geometry<kFirstWithUnits + kIndices, DecodedPair<kType>>>...}.at(index);
}

}  // namespace

Kernel weight_only_kernel(int instance, DType tokens) {
  const std::make_integer_sequence<int, kTiles.size() - kFirstWithUnits> indices;
  return tokens == DType::kFloat16 ? look_up<DType::kFloat16>(instance - kFirstWithUnits, indices)
                                   : look_up<DType::kBFloat16>(instance - kFirstWithUnits, indices);
}

}  // namespace octad::cuda::sm80
