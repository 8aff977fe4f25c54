// Stacks of weights in every format, with what their codes mean stated apart from the library's rule.
#pragma once

#include <cmath>
#include <string>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "reference/reference.h"
#include "support/random.h"
#include "support/weight_formats.h"

namespace octad::test::weights {

constexpr Element kElements[] = {Element::kE4M3,  Element::kE4M3Fnuz, Element::kE2M1, Element::kInt2,
                                 Element::kInt3,  Element::kInt4,     Element::kInt8, Element::kUInt2,
                                 Element::kUInt3, Element::kUInt4,    Element::kUInt8};

inline bool is_unsigned(Element element) { return name(element).starts_with("uint"); }
inline bool is_signed(Element element) { return name(element).starts_with("int"); }

inline DType dtype_of(Element element) {
  if (element == Element::kE4M3) return DType::kE4M3;
  return element == Element::kE4M3Fnuz ? DType::kE4M3Fnuz : is_signed(element) ? DType::kInt8 : DType::kUInt8;
}

struct Integral {
  explicit Integral(Element element)
      : count(1 << Format{element}.bits()), least(is_signed(element) ? -count / 2 : 0), most(least + count - 1) {}

  int count;
  int least;
  int most;
};

inline float value_of(Element element, uint8_t code) {
  constexpr float kE2M1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  if (element == Element::kE2M1) return code < 8 ? kE2M1[code] : -kE2M1[code - 8];
  return is_unsigned(element) ? static_cast<float>(code) : Matrix::code_value(dtype_of(element), code);
}

inline float rounded(DType dtype, float value) {
  if (dtype == DType::kUInt8) return e8m0_to_float(e8m0_at_least(value));
  uint32_t memory = 0;
  const Matrix cell{&memory, dtype};
  cell.store(0, 0, value);
  return cell.load(0, 0);
}

inline bool is_same(float a, float b) { return float_bits(a) == float_bits(b) || (std::isnan(a) && std::isnan(b)); }

struct WeightForm {
  Format format;
  DType scale_dtype = DType::kFloat32;
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t cols = 1;
  bool shares_scales = false;
  int origin_row = 0;
  int origin_col = 0;

  [[nodiscard]] bool has_global_scales() const { return scale_dtype == DType::kE4M3; }

  [[nodiscard]] std::string str() const {
    return format.str() + " in " + std::string(name(scale_dtype)) + ", " + std::to_string(batches) + " of " +
           std::to_string(rows) + " by " + std::to_string(cols);
  }
};

// Now and then a matrix is so wide or tall that a block takes several tiles, or a whole block of GPU threads.
inline WeightForm draw_form(Random& random, int round) {
  constexpr DType kScaleDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kUInt8};
  WeightForm form{random.format(kElements[round % std::size(kElements)]), random.pick(kScaleDTypes),
                  1 + random.below(3), 1 + random.below(12), 1 + random.below(300)};
  if (round % 7 == 6) {
    form.format = Format::parse("nvfp4");
    form.scale_dtype = DType::kE4M3;
  }
  if (round % 10 == 9) {
    const bool is_wide = random.below(2) == 0;
    form.batches = 1;
    form.rows = is_wide ? 2 : 130 + random.below(20);
    form.cols = is_wide ? 16400 + random.below(99) : 260 + random.below(20);
  }
  form.shares_scales = form.format.block_rows == Format::kAll && random.below(2) == 0;
  return form;
}

// The tensors of a quantized stack, whose matrices lie one below the other.
struct WeightStack {
  WeightStack(const WeightForm& given, Random& random)
      : form(given),
        grids(form.shares_scales ? 1 : form.batches),
        grid_rows(form.format.row_blocks(form.rows + form.origin_row)),
        codes(dtype_of(form.format.element), form.batches * form.rows, form.cols, random.pick(kLayouts)),
        scales(form.scale_dtype, grids * grid_rows, form.format.col_blocks(form.cols + form.origin_col),
               random.pick(kLayouts)),
        zeros(DType::kUInt8, scales.rows, scales.cols, random.pick(kLayouts)),
        global_scales(DType::kFloat32, codes.rows, 1) {}

  QuantizedStack on(Site& site) const {
    const auto grid_of = [&](const Tensor& tensor) {
      Stack stack = site.stack(tensor, grids);
      if (form.shares_scales) stack.batch_stride = 0;
      stack.batches = form.batches;
      return stack;
    };
    const auto extent = [](int block) { return block == Format::kAll ? kWholeExtent : block; };
    const Stack grid = grid_of(scales);
    QuantizedStack q{site.stack(codes, form.batches), ScaleGrid::of(grid), extent(form.format.block_rows),
                     extent(form.format.block_cols), form.format.element};
    q.scales.batch_stride = grid.batch_stride;
    q.origin_row = form.origin_row;
    q.origin_col = form.origin_col;
    if (is_unsigned(form.format.element)) q.zeros = grid_of(zeros);
    if (form.has_global_scales()) q.global_scales = site.stack(global_scales, form.batches);
    return q;
  }

  // These count rows through all matrices.
  [[nodiscard]] int64_t down(int64_t row) const {
    const int block = form.format.block_rows;
    return (form.shares_scales ? 0 : row / form.rows * grid_rows) +
           (block == Format::kAll ? 0 : (row % form.rows + form.origin_row) / block);
  }

  [[nodiscard]] int64_t across(int64_t col) const {
    return form.format.block_cols == Format::kAll ? 0 : (col + form.origin_col) / form.format.block_cols;
  }

  [[nodiscard]] float scale(int64_t row, int64_t col) const { return ScaleGrid::of(scales).load(0, row, col); }

  [[nodiscard]] int zero(int64_t row, int64_t col) const {
    return is_unsigned(form.format.element) ? *zeros.at<uint8_t>(row, col) : 0;
  }

  void fill(Random& random) const {
    const Integral range(form.format.element);
    for_each(codes,
             [&](int64_t row, int64_t col) { *codes.at<uint8_t>(row, col) = range.least + random.below(range.count); });
    for_each(scales, [&](int64_t row, int64_t col) {
      ScaleGrid::of(scales).store(0, row, col, rounded(scales.dtype, random.value()));
      *zeros.at<uint8_t>(row, col) = random.below(range.count);
    });
    for_each(global_scales,
             [&](int64_t row, int64_t col) { global_scales.store(row, col, std::abs(random.value()) / 999); });
  }

  template <class Visit>
  static void for_each(const Matrix& matrix, const Visit& visit) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t col = 0; col < matrix.cols; ++col) visit(row, col);
    }
  }

  WeightForm form;
  int64_t grids;
  int64_t grid_rows;
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor global_scales;
};

inline void dequantize(Site& site, const QuantizedStack& q, const Tensor& out) {
  const Stack to = site.stack(out, q.codes.batches);
  ops::dispatch(
      site.device(), [&](int gpu) { cuda::dequantize(gpu, q, to, {}); },
      [&](cpu::Isa isa) { cpu::dequantize(isa, q, to); }, [&] { reference::dequantize(q, to); });
  site.fetch();
}

}  // namespace octad::test::weights
