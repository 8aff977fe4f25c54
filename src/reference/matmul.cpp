#include <algorithm>

#include "formats/packed_layout.h"
#include "reference/reference.h"

namespace octad::reference {
namespace {

double dot(const Product& product, int64_t row, int64_t col) {
  const ScaledMatrix& a = product.a;
  const ScaledMatrix& w = product.w;
  double sum = 0;
  for (int64_t first = 0, end = 0; first < product.k(); first = end) {
    end = std::min({a.end_of_block(first), w.end_of_block(first), product.k()});
    double run_sum = 0;
    for (int64_t i = first; i < end; ++i) {
      run_sum += double{a.values.load(row, i)} * Matrix::code_value(w.values.dtype, load_code(w, col, i));
    }
    if (a.is_quantized()) run_sum *= *a.scale_at(row, first / a.block_cols);
    sum += run_sum * *w.scale_at(col, first / w.block_cols);
  }
  return sum;
}

}  // namespace

void matmul(const Product& product) {
  for (int64_t row = 0; row < product.m(); ++row) {
    for (int64_t col = 0; col < product.n(); ++col) {
      const double bias = product.has_bias() ? product.bias.load(0, col) : 0;
      product.out.store(row, col, static_cast<float>(dot(product, row, col) + bias));
    }
  }
}

}  // namespace octad::reference
