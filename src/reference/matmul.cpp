#include <algorithm>

#include "formats/cpu_groups.h"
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
      const float weight =
          w.is_quantized() ? Matrix::code_value(w.values.dtype, load_code(w, col, i)) : w.values.load(col, i);
      run_sum += double{a.values.load(row, i)} * weight;
    }
    if (a.is_quantized()) run_sum *= *a.scale_at(row, first / a.block_cols);
    sum += w.is_quantized() ? run_sum * *w.scale_at(col, first / w.block_cols) : run_sum;
  }
  return sum;
}

double weight(const cpu_groups::Layout& layout, int64_t row, int64_t col) {
  using cpu_groups::kPanelRows;
  const GroupedWeights& w = layout.w;
  const int64_t group = col / w.group_cols;
  const uint8_t code = layout.code(row, col);
  const uint8_t* zeros = layout.zeros(row / kPanelRows);
  const int zero = zeros != nullptr ? zeros[group * kPanelRows + row % kPanelRows] : middle_of(w.coding);
  const double level = w.coding == Coding::kE4M3   ? e4m3_to_float(code)
                       : w.coding == Coding::kE2M1 ? e2m1_to_float(code)
                                                   : static_cast<float>(code - zero);
  return level * layout.scales(row / kPanelRows).load(0, row % kPanelRows, group) *
         layout.global_scales(row / kPanelRows)[row % kPanelRows];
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

void matmul(const WeightOnlyProduct& product) {
  const cpu_groups::Layout layout(product.w);
  for (int64_t row = 0; row < product.out.rows; ++row) {
    for (int64_t col = 0; col < product.out.cols; ++col) {
      double sum = product.bias.rows != 0 ? product.bias.load(0, col) : 0;
      for (int64_t i = 0; i < product.w.cols; ++i) {
        const int64_t source = product.order.source(i);
        if (source >= 0) sum += product.a.load(row, source) * weight(layout, col, i);
      }
      product.out.store(row, col, static_cast<float>(sum));
    }
  }
}

}  // namespace octad::reference
