#include "support/gpu_weight_only.h"

#include <array>
#include <cmath>

#include "cuda/backend.h"
#include "formats/gpu_fragments.h"
#include "support/random.h"

namespace octad::test {
namespace {

double code_value(Coding coding, int code) {
  constexpr std::array kE2M1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  if (coding == Coding::kE2M1) return code < 8 ? kE2M1.at(code) : -kE2M1.at(code - 8);
  return coding == Coding::kE4M3 ? double{e4m3_to_float(static_cast<uint8_t>(code))} : code;
}

Tensor random_codes(Random& random, Coding coding, int64_t rows, int64_t cols) {
  Tensor codes(DType::kUInt8, rows, cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    do {
      codes.buffer.data()[i] = static_cast<uint8_t>(random.below(1 << bits_of(coding)));
    } while (std::isnan(code_value(coding, codes.buffer.data()[i])));
  }
  return codes;
}

}  // namespace

std::string name(const WeightOnlyCase& c) {
  constexpr std::array kCodings{"uint4", "uint8", "e4m3", "e2m1"};
  return std::to_string(c.m) + "x" + std::to_string(c.n) + "x" + std::to_string(c.k) + "_" +
         std::string(octad::name(c.input)) + "_" + kCodings.at(static_cast<size_t>(c.coding)) + "_" +
         (c.group_cols == kWholeExtent ? "row" : std::to_string(c.group_cols));
}

GpuWeightOnly::GpuWeightOnly(const WeightOnlyCase& c) : GpuResult(Tensor(c.output, c.m, c.n)) {
  Random random;
  const int64_t groups = ceil_div(int64_t{c.k}, c.group_cols);
  const Tensor a = random.floats(c.input, c.m, c.k);
  const Tensor bias = random.floats(DType::kBFloat16, 1, c.n);
  const Tensor codes = random_codes(random, c.coding, c.n, c.k);
  const Tensor zeros = random_codes(random, c.coding, c.n, groups);
  const Tensor globals = random.floats(DType::kFloat32, c.n, 1);
  const Tensor scales(c.scale_dtype, c.n, groups);
  const bool has_globals = c.scale_dtype == DType::kE4M3;
  const float size = std::ldexp(bits_of(c.coding) == 4 ? 0x1p-4f : 0x1p-9f, c.exponent);
  for (int64_t i = 0; i < c.n * groups; ++i) {
    ScaleGrid::of(scales).store(0, i / groups, i % groups, (std::abs(random.value()) + 1) * size);
  }

  std::vector<double> left;
  std::vector<double> right;
  for (int64_t i = 0; i < int64_t{c.m} * c.k; ++i) left.push_back(a.load(i / c.k, i % c.k));
  for (int64_t row = 0; row < c.n; ++row) {
    for (int64_t col = 0; col < c.k; ++col) {
      const int64_t group = col / c.group_cols;
      const int zero = c.has_zeros ? *zeros.at<uint8_t>(row, group) : middle_of(c.coding);
      right.push_back((code_value(c.coding, *codes.at<uint8_t>(row, col)) - zero) *
                      ScaleGrid::of(scales).load(0, row, group) * (has_globals ? globals.load(row, 0) : 1));
    }
  }
  const bool is_exact = c.group_cols == kWholeExtent || scales.element_bytes() == 1 || c.input == DType::kFloat32;
  expect(left, right, c.k, c.has_bias ? Matrix(bias) : Matrix{}, is_exact ? 0x1p-14 : 0x1p-6);

  GroupedWeights w{nullptr, c.n, c.k, c.coding, c.group_cols, c.scale_dtype, c.has_zeros};
  w.data = keep(gpu_fragments::Layout(w).bytes());
  const ColumnOrder order{.source_cols = c.k, .block_cols = c.group_cols, .stretch = c.group_cols};
  QuantizedStack plain{{upload(codes)}, ScaleGrid::of(upload(scales)), 1, c.group_cols};
  if (c.has_zeros) plain.zeros = {upload(zeros)};
  if (has_globals) plain.global_scales = {upload(globals)};
  cuda::pack(0, {plain, w, order}, {});
  product_ = {upload(a), w, order, c.has_bias ? upload(bias) : Matrix{}, out()};
}

}  // namespace octad::test
