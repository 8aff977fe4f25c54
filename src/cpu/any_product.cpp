#include "cpu/any_product.h"

#include "formats/cpu_groups.h"

namespace octad::cpu {
namespace {

constexpr float kOne = 1;

ScaledMatrix outline_of(const GroupedWeights& w) {
  const Matrix codes{nullptr, DType::kUInt8, w.rows, cpu_groups::Layout(w).padded_cols};
  return {codes, {}, 1, w.group_cols, Packing::kCpuPanels};
}

}  // namespace

AnyProduct::AnyProduct(const Product& product) : Product(product) {
  if (w.is_quantized()) return;
  w = {w.values, {const_cast<float*>(&kOne), DType::kFloat32, 1, 1}, kWholeExtent, kWholeExtent};
}

AnyProduct::AnyProduct(const WeightOnlyProduct& product)
    : Product{{product.a, {}}, outline_of(product.w), product.bias, product.out},
      grouped(product.w),
      order(product.order) {}

}  // namespace octad::cpu
