#include "ops/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "formats/packed_layout.h"

namespace octad::ops {
namespace {

bool spans_matrices(const Format& format) {
  return format.block_rows == Format::kAll && format.block_cols == Format::kAll;
}

void check_scale_dtype(const Argument& argument, const QuantizedView& view) {
  const DType dtype = view.scales.dtype;
  if (view.scale_layout == ScaleLayout::kPacked) return check_dtype(argument, dtype, {DType::kInt32});
  if (view.scale_layout == ScaleLayout::kSwizzled) return check_dtype(argument, dtype, {DType::kUInt8});
  if (view.format.scale == ScaleType::kE8M0) return check_dtype(argument, dtype, {DType::kUInt8, DType::kFloat32});
  check_dtype(argument, dtype, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

void check_contiguous_tail(const Argument& argument, const TensorView& view, int dims) {
  if (count_elements(shape_of(view)) == 0) return;
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= view.rank - dims; stride *= view.shape[dim--]) {
    if (view.shape[dim] > 1 && view.strides[dim] != stride) argument.refuse("no gaps", describe_layout(view));
  }
}

void check_experts(const Argument& argument, const QuantizedView& view, Device device) {
  const Argument offsets = argument.offsets();
  const Argument rows = argument.counts();
  if (view.scale_layout != ScaleLayout::kPerExpert) {
    if (!view.expert_offsets && !view.expert_rows) return;
    (view.expert_offsets ? offsets : rows).refuse("none, without the scale layout expert", "a tensor");
  }
  if (!view.expert_offsets) offsets.refuse("a tensor, for the scale layout expert", "none");
  check_integers(offsets, *view.expert_offsets, device);
  const int64_t entries = view.expert_offsets->shape[0];
  if (!view.expert_rows) {
    if (entries < 2) offsets.refuse("at least 2 entries", std::to_string(entries));
    return;
  }
  check_integers(rows, *view.expert_rows, device);
  const int64_t experts = view.expert_rows->shape[0];
  if (experts == 0 || (experts != entries && experts + 1 != entries)) {
    rows.refuse("at least 1 entry, and as many as the " + std::to_string(entries) + " offsets or one less",
                std::to_string(experts));
  }
}

template <class Visit>
void for_each_tensor(const Argument& argument, const QuantizedView& view, const Visit& visit) {
  visit(argument.codes(), view.codes);
  visit(argument.scales(), view.scales);
  if (view.expert_offsets) visit(argument.offsets(), *view.expert_offsets);
  if (view.expert_rows) visit(argument.counts(), *view.expert_rows);
}

}  // namespace

std::string_view name(ScaleLayout layout) {
  switch (layout) {
    case ScaleLayout::kStrided: return "strided";
    case ScaleLayout::kPacked: return "packed";
    case ScaleLayout::kSwizzled: return "swizzled";
    case ScaleLayout::kPerExpert: return "expert";
  }
  return "an unknown layout";
}

void check_format(const Argument& argument, const Format& format) {
  const auto is_extent = [](int32_t extent) { return extent > 0 && extent <= Format::kMaxBlockExtent; };
  const bool has_codes =
      format.element == Element::kE4M3 || format.element == Element::kE4M3Fnuz || format.element == Element::kInt8;
  if (!has_codes || (format.scale != ScaleType::kFloat && format.scale != ScaleType::kE8M0)) {
    argument.refuse("a format of e4m3, e4m3fnuz or int8, with float or e8m0 scales", format.str());
  }
  const bool is_row = format.block_rows == 1 && format.block_cols == Format::kAll;
  if (!spans_matrices(format) && !is_row && !(is_extent(format.block_rows) && is_extent(format.block_cols))) {
    argument.refuse("the block tensor, row or RxC with extents from 1 to " + std::to_string(Format::kMaxBlockExtent),
                    format.str());
  }
}

void check_layout(const Argument& argument, const Format& format, ScaleLayout layout, int64_t rank) {
  if (layout == ScaleLayout::kStrided) return;
  const std::string purpose = " for the scale layout " + std::string(name(layout));
  if (layout == ScaleLayout::kPerExpert) {
    if (format.block_rows != 1) argument.refuse("blocks of one row" + purpose, format.str());
    if (rank != 2) argument.refuse("2 dimensions" + purpose, std::to_string(rank));
    return;
  }
  if (layout != ScaleLayout::kPacked && layout != ScaleLayout::kSwizzled) {
    argument.refuse("a scale layout", std::string(name(layout)));
  }
  if (format.scale != ScaleType::kE8M0) argument.refuse("e8m0 scales" + purpose, format.str());
  // Swizzled scales have one dimension more than their codes.
  const int most = TensorView::kMaxRank - (layout == ScaleLayout::kSwizzled ? 1 : 0);
  if (rank < 2 || rank > most) {
    argument.refuse("2 to " + std::to_string(most) + " dimensions" + purpose, std::to_string(rank));
  }
}

void check_same_element(const Argument& argument, const Format& format, const Format& weights) {
  if (format.element == weights.element) return;
  argument.refuse("a format of " + std::string(name(weights.element)) + ", as the weights have", format.str());
}

void check_activations(std::string_view operation, const Format& weights, const std::optional<Format>& activations,
                       bool has_input_scale, float amax_cap) {
  const Argument format{operation, "activations"};
  const Argument cap{operation, "amax_cap"};
  const bool is_capped = amax_cap != INFINITY;
  if (!activations) {
    const char* expected = "none without a format for the activations";
    if (has_input_scale) Argument{operation, "input_scale"}.refuse(expected, "one");
    if (is_capped) cap.refuse(expected, describe(amax_cap));
    return;
  }
  check_format(format, *activations);
  check_same_element(format, *activations, weights);
  check_amax_cap(cap, amax_cap, kSmallestAmax);
  if (!has_input_scale) return;
  if (!spans_matrices(*activations)) format.refuse("the block tensor beside input_scale", activations->str());
  if (is_capped) cap.refuse("none beside input_scale", describe(amax_cap));
}

DType code_dtype(const Format& format) {
  return format.element == Element::kE4M3   ? DType::kE4M3
         : format.element == Element::kInt8 ? DType::kInt8
                                            : DType::kE4M3Fnuz;
}

Extents scales_shape(Shape codes, const Format& format, ScaleLayout layout) {
  Extents shape(codes);
  int64_t& cols = shape.from_end(1);
  cols = format.col_blocks(cols);
  if (codes.size() == 1) return shape;
  int64_t& rows = shape.from_end(2);
  rows = format.row_blocks(rows);
  if (layout == ScaleLayout::kPacked || layout == ScaleLayout::kSwizzled) cols = ceil_div(cols, ScaleGrid::kWordCols);
  if (layout != ScaleLayout::kSwizzled) return shape;
  rows = ceil_div(rows, ScaleGrid::kTileRows);
  shape.append(ScaleGrid::kTileBytes);
  return shape;
}

void check_quantized(const Argument& argument, const QuantizedView& view, Device device) {
  check_format(argument, view.format);
  check_dtype(argument.codes(), view.codes.dtype, {code_dtype(view.format)});
  check_view(argument.codes(), view.codes, device);
  check_layout(argument, view.format, view.scale_layout, view.codes.rank);
  check_scale_dtype(argument.scales(), view);
  check_view(argument.scales(), view.scales, device);
  Extents expected = scales_shape(shape_of(view.codes), view.format, view.scale_layout);
  if (shares_scales(view)) std::fill_n(expected.begin(), view.codes.rank - 2, 1);
  check_shape(argument.scales(), shape_of(view.scales), expected.shape());
  if (view.scale_layout == ScaleLayout::kSwizzled) check_contiguous_tail(argument.scales(), view.scales, 3);
  if (view.scale_layout == ScaleLayout::kPerExpert) check_contiguous_tail(argument.scales(), view.scales, 2);
  check_experts(argument, view, device);
}

void check_packed(const Argument& argument, const PackedWeights& weights, Device device) {
  check_format(argument, weights.format);
  check_device(argument, weights.device, device);
  check_extents(argument, std::array{weights.rows, weights.cols});
  if (!is_aligned(weights.data, PackedWeights::kAlignmentBytes)) {
    argument.refuse("an address aligned to " + std::to_string(PackedWeights::kAlignmentBytes) + " bytes",
                    "one that is not");
  }
}

void check_has_data(const Argument& argument, const QuantizedView& view) {
  for_each_tensor(argument, view, [](const Argument& part, const TensorView& tensor) { check_has_data(part, tensor); });
}

void check_has_data(const Argument& argument, const PackedWeights& weights) {
  check_has_data(argument, as_bytes(weights));
}

void check_writable_scales(const Argument& argument, const QuantizedView& view) {
  check_writable(argument.scales(), view.scales);
  for_each_tensor(argument, view, [&](const Argument& part, const TensorView& tensor) {
    if (&tensor != &view.scales) check_apart(argument.scales(), view.scales, part, tensor);
  });
}

void check_writable(const Argument& argument, const QuantizedView& view) {
  check_writable(argument.codes(), view.codes);
  check_writable_scales(argument, view);
  for_each_tensor(argument, view, [&](const Argument& part, const TensorView& tensor) {
    if (&tensor != &view.scales && &tensor != &view.codes) check_apart(argument.codes(), view.codes, part, tensor);
  });
}

void check_apart(const Argument& argument, const TensorView& output, const Argument& other,
                 const QuantizedView& input) {
  for_each_tensor(other, input,
                  [&](const Argument& part, const TensorView& tensor) { check_apart(argument, output, part, tensor); });
}

void check_apart(const Argument& argument, const QuantizedView& output, const Argument& other,
                 const TensorView& input) {
  check_apart(argument.codes(), output.codes, other, input);
  check_apart(argument.scales(), output.scales, other, input);
}

int block_extent(int32_t extent) { return extent == Format::kAll ? kWholeExtent : extent; }

bool shares_scales(const QuantizedView& view) {
  const auto matrices = [&](const TensorView& part) {
    return count_elements(shape_of(part).first(std::clamp(view.codes.rank - 2, 0, part.rank)));
  };
  return spans_matrices(view.format) && matrices(view.codes) != 1 && matrices(view.scales) == 1;
}

ScaledMatrix as_matrix(const PackedWeights& weights) {
  const Format& format = weights.format;
  const Packing packing = weights.device.kind == DeviceKind::kCuda ? Packing::kGpuTiles : Packing::kCpuPanels;
  const int64_t col_blocks = format.col_blocks(weights.cols);
  auto* scales = static_cast<char*>(weights.data);
  if (scales != nullptr) scales += packed_scales_offset(packing, weights.rows, weights.cols);
  return {{weights.data, code_dtype(format), weights.rows, weights.cols},
          {scales, DType::kFloat32, format.row_blocks(weights.rows), col_blocks, col_blocks},
          block_extent(format.block_rows),
          block_extent(format.block_cols),
          packing};
}

TensorView as_bytes(const PackedWeights& weights) {
  const ScaledMatrix w = as_matrix(weights);
  const int64_t scale_bytes = w.scales.rows * w.scales.cols * w.scales.element_bytes();
  const int64_t bytes =
      scale_bytes == 0 ? 0 : packed_scales_offset(w.packing, weights.rows, weights.cols) + scale_bytes;
  return TensorView::contiguous(weights.data, DType::kUInt8, {bytes}, weights.device);
}

}  // namespace octad::ops
