#include "ops/product_steps.h"

#include <algorithm>
#include <numeric>

#include "ops/stacks.h"

namespace octad::ops {

Context Scratch::rest() const {
  Context rest = context_;
  rest.workspace = arena_.rest();
  rest.workspace_bytes -= arena_.used_bytes();
  return rest;
}

ScaledOperand ScaledOperand::joined(const Argument& argument, const QuantizedView& view) {
  const Matrix codes = as_matrix(argument.codes(), view.codes);
  const Stacks stacks(shape_of(view.codes), {&view.codes, &view.scales}, can_join_rows(view));
  if (stacks.count() > 1) argument.scales().refuse("evenly spaced matrices", describe_layout(view.scales));
  const QuantizedStack stack = stacks.quantized(view, 0);
  // Where a matrix starts or ends inside a block, the joined one needs finer blocks. Their height is a power of two,
  // so that the length of a sequence does not decide which kernels can take it.
  const Format uncut = uncut_blocks(view.format, view.origin);
  const int most_rows = block_extent(uncut.block_rows);
  const int64_t rows = std::max<int64_t>(stack.codes.rows, 1);
  const int64_t common_rows = most_rows >= rows ? rows : std::gcd(rows, most_rows);
  const int64_t block_rows = stack.codes.batches <= 1 ? most_rows : common_rows & -common_rows;
  const ScaleGrid& grid = stack.scales;
  const Matrix scales{grid.data,
                      grid.dtype,
                      ceil_div(stack.codes.rows, block_rows) * stack.codes.batches,
                      uncut.col_blocks(codes.cols),
                      grid.row_stride,
                      grid.col_stride};
  const bool is_ready = has_plain_scales(stack) && stack.codes.batches <= 1;
  return {{codes, scales, static_cast<int>(block_rows), block_extent(uncut.block_cols)},
          is_ready ? std::nullopt : std::optional(stack)};
}

ScaledMatrix ScaledOperand::prepare(Device device, Scratch& scratch) const {
  if (!stored) return matrix;
  ScaledMatrix widened = matrix;
  widened.scales = scratch.take(DType::kFloat32, matrix.scales.rows, matrix.scales.cols);
  if (!scratch.runs() || matrix.scales.cols == 0) return widened;
  QuantizedStack to{stored->codes, ScaleGrid::of(widened.scales), matrix.block_rows, matrix.block_cols};
  to.scales.rows /= stored->codes.batches;
  to.scales.batch_stride = to.scales.rows * to.scales.cols;
  run(device, Conversion{*stored, to}, scratch.rest());
  return widened;
}

bool has_plain_scales(const QuantizedStack& stack) {
  const ScaleGrid& scales = stack.scales;
  return scales.layout == ScaleLayout::kStrided && scales.dtype == DType::kFloat32 && stack.origin_row == 0 &&
         stack.origin_col == 0;
}

ScaledMatrix weights_without_columns(Device device, int64_t rows) {
  return as_matrix(PackedWeights{nullptr, device, rows, 0, {Element::kE4M3, kBlockSize, kBlockSize}});
}

void check_input_scale(const Argument& argument, const TensorView& input_scale, Device device) {
  check_dtype(argument, input_scale.dtype, {DType::kFloat32});
  check_view(argument, input_scale, device);
  if (count_elements(shape_of(input_scale)) != 1) {
    argument.refuse("one element", "shape " + describe(shape_of(input_scale)));
  }
}

ActivationFormat activation_format(const Format& format, const std::optional<TensorView>& input_scale, float amax_cap) {
  return {{.code_dtype = code_dtype(format),
           .scale_dtype = format.scale == ScaleType::kE8M0 ? DType::kUInt8 : DType::kFloat32,
           .amax_cap = amax_cap},
          block_extent(format.block_rows),
          block_extent(format.block_cols),
          input_scale.has_value(),
          input_scale ? static_cast<const float*>(input_scale->data) : nullptr};
}

}  // namespace octad::ops
