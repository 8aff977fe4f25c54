#include "reference/reference.h"

#include <algorithm>

#include "formats/packed_layout.h"

namespace octad::reference {
namespace {

void quantize_block(const Matrix& x, const ScaledMatrix& out, int64_t first_row, int64_t first_col) {
  const int64_t end_row = std::min(first_row + out.block_rows, x.rows);
  const int64_t end_col = std::min(first_col + kBlockSize, x.cols);
  uint32_t amax_bits = 0;
  for (int64_t row = first_row; row < end_row; ++row) {
    for (int64_t col = first_col; col < end_col; ++col) {
      amax_bits = std::max(amax_bits, float_bits(x.load(row, col)) & kFloatMagnitudeMask);
    }
  }
  const float scale = e4m3_block_scale(amax_bits);
  *out.scale_at(first_row, first_col / kBlockSize) = scale;
  for (int64_t row = first_row; row < end_row; ++row) {
    for (int64_t col = first_col; col < end_col; ++col) out.values.store(row, col, x.load(row, col) * (1.0f / scale));
  }
}

double dot(const Product& product, int64_t row, int64_t col) {
  double sum = 0;
  for (int64_t first = 0; first < product.k(); first += kBlockSize) {
    double block_sum = 0;
    for (int64_t i = first; i < std::min(first + kBlockSize, product.k()); ++i) {
      block_sum += double{product.a.values.load(row, i)} * e4m3_to_float(load_code(product.w, col, i));
    }
    if (product.a.is_quantized()) block_sum *= *product.a.scale_at(row, first / kBlockSize);
    sum += block_sum * *product.w.scale_at(col, first / kBlockSize);
  }
  return sum;
}

}  // namespace

void quantize(const Matrix& x, const ScaledMatrix& out) {
  for (int64_t row = 0; row < x.rows; row += out.block_rows) {
    for (int64_t col = 0; col < x.cols; col += kBlockSize) quantize_block(x, out, row, col);
  }
}

void dequantize(const ScaledMatrix& q, const Matrix& out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; ++col) {
      out.store(row, col, q.values.load(row, col) * *q.scale_at(row, col / kBlockSize));
    }
  }
}

void matmul(const Product& product) {
  for (int64_t row = 0; row < product.m(); ++row) {
    for (int64_t col = 0; col < product.n(); ++col) {
      const double bias = product.has_bias() ? product.bias.load(0, col) : 0;
      product.out.store(row, col, static_cast<float>(dot(product, row, col) + bias));
    }
  }
}

}  // namespace octad::reference
