#include "ops/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string>

#include "formats/packed_layout.h"
#include "ops/weight_only.h"

namespace octad::ops {
namespace {

constexpr Format kMxfp8{Element::kE4M3, 1, 32, ScaleType::kE8M0};
constexpr Format kMxfp4{Element::kE2M1, 1, 32, ScaleType::kE8M0};
constexpr Format kNvfp4{Element::kE2M1, 1, 16, ScaleType::kE4M3};

bool spans_matrices(const Format& format) {
  return format.block_rows == Format::kAll && format.block_cols == Format::kAll;
}

void check_scale_storage(const Argument& argument, const QuantizedView& view) {
  const DType dtype = view.scales.dtype;
  if (view.scale_layout == ScaleLayout::kPacked) return check_dtype(argument, dtype, {DType::kInt32});
  if (view.scale_layout == ScaleLayout::kSwizzled) return check_dtype(argument, dtype, {DType::kUInt8});
  check_scale_dtype(argument, view.format, dtype);
}

void check_origin(const Argument& argument, const Format& format, const Origin& origin) {
  const auto is_inside = [](int32_t place, int32_t extent) { return place >= 0 && place < std::max(extent, 1); };
  if (is_inside(origin[0], format.block_rows) && is_inside(origin[1], format.block_cols)) return;
  argument.with(".origin").refuse("a place in the first block of " + format.str(), describe_origin(origin));
}

// The shape of the scales, where only the format and the origin settle it.
Extents blocks_of(const QuantizedView& view) {
  Extents reach(shape_of(view.codes));
  for (int place = 1; place <= std::min(view.codes.rank, 2); ++place) {
    if (reach.from_end(place) != 0) reach.from_end(place) += view.origin[2 - place];
  }
  return scales_shape(reach.shape(), view.format, view.scale_layout);
}

void check_presence(const Argument& argument, bool is_there, bool belongs, const Format& format) {
  if (is_there == belongs) return;
  argument.refuse((belongs ? "a tensor for " : "none for ") + format.str(), is_there ? "a tensor" : "none");
}

void check_weight_parts(const Argument& argument, const QuantizedView& view, Device device) {
  check_presence(argument.zeros(), view.zeros.has_value(), has_zeros(view.format), view.format);
  check_presence(argument.global_scale(), view.global_scale.has_value(), view.format.scale == ScaleType::kE4M3,
                 view.format);
  if (view.scale_layout != ScaleLayout::kStrided && (view.zeros || view.group_index || view.origin != Origin{})) {
    argument.refuse("strided scales beside zero points, a group index or an origin",
                    "the scale layout " + std::string(name(view.scale_layout)));
  }
  if (view.zeros) {
    check_dtype(argument.zeros(), view.zeros->dtype, {DType::kUInt8});
    check_view(argument.zeros(), *view.zeros, device);
    check_shape(argument.zeros(), shape_of(*view.zeros), shape_of(view.scales));
  }
  if (view.group_index) {
    check_indexable(argument.group_index(), view.format, view.origin);
    const TensorView& index = *view.group_index;
    check_dtype(argument.group_index(), index.dtype, {DType::kInt32, DType::kInt64});
    check_view(argument.group_index(), index, device);
    const std::array each{view.codes.shape[0], shape_of(view.codes).back()};
    check_shape(argument.group_index(), shape_of(index),
                Shape(each).last(view.codes.rank == 3 && index.rank == 2 ? 2 : 1));
  }
  if (view.global_scale) {
    check_dtype(argument.global_scale(), view.global_scale->dtype, {DType::kFloat32});
    check_view(argument.global_scale(), *view.global_scale, device);
    global_scale_by_row(argument, view);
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
  if (view.zeros) visit(argument.zeros(), *view.zeros);
  if (view.group_index) visit(argument.group_index(), *view.group_index);
  if (view.global_scale) visit(argument.global_scale(), *view.global_scale);
}

// Refuses a part that cannot be written without changing itself or another.
void check_writable_part(const Argument& argument, const QuantizedView& view, const Argument& part,
                         const TensorView& written) {
  check_writable(part, written);
  for_each_tensor(argument, view, [&](const Argument& other, const TensorView& tensor) {
    if (&tensor != &written) check_apart(part, written, other, tensor);
  });
}

}  // namespace

std::string describe_origin(const Origin& origin) { return describe(std::array<int64_t, 2>{origin[0], origin[1]}); }

bool has_arithmetic(const Format& activations) {
  return activations != kMxfp8 && activations != kMxfp4 && activations != kNvfp4;
}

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
  if (format.element > Element::kUInt8) argument.refuse("an element", "an unknown one");
  if (format.scale != ScaleType::kFloat && format.scale != ScaleType::kE8M0 && format != kNvfp4) {
    argument.refuse("nvfp4, or a format with float or e8m0 scales", format.str());
  }
  const bool is_row = format.block_rows == 1 && format.block_cols == Format::kAll;
  if (!spans_matrices(format) && !is_row && !(is_extent(format.block_rows) && is_extent(format.block_cols))) {
    argument.refuse("the block tensor, row or RxC with extents from 1 to " + std::to_string(Format::kMaxBlockExtent),
                    format.str());
  }
}

void check_8_bit_format(const Argument& argument, const Format& format) {
  if (!has_8_bit_kernels(format)) {
    argument.refuse("a format of e4m3, e4m3fnuz or int8, with float or e8m0 scales", format.str());
  }
  check_format(argument, format);
}

void check_scale_dtype(const Argument& argument, const Format& format, DType dtype) {
  if (format.scale == ScaleType::kE4M3) return check_dtype(argument, dtype, {DType::kE4M3});
  if (format.scale == ScaleType::kE8M0) return check_dtype(argument, dtype, {DType::kUInt8, DType::kFloat32});
  check_dtype(argument, dtype, {DType::kFloat32, DType::kFloat16, DType::kBFloat16});
}

void check_indexable(const Argument& argument, const Format& format, const Origin& origin) {
  check_presence(argument, true, format.block_rows == 1 && format.element != Element::kE4M3Fnuz, format);
  if (origin != Origin{}) argument.refuse("none beside the origin " + describe_origin(origin), "a tensor");
}

void check_whole_blocks(const Argument& argument, const QuantizedView& view) {
  if (view.group_index) argument.group_index().refuse("none", "a tensor");
  if (view.origin != Origin{}) argument.with(".origin").refuse("[0, 0]", describe_origin(view.origin));
}

void check_layout(const Argument& argument, const Format& format, ScaleLayout layout, int64_t rank) {
  if (layout == ScaleLayout::kStrided) return;
  const std::string purpose = " for the scale layout " + std::string(name(layout));
  if (layout == ScaleLayout::kPerExpert) {
    if (!has_8_bit_kernels(format)) argument.refuse("e4m3, e4m3fnuz or int8" + purpose, format.str());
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
  if (has_arithmetic(*activations)) {
    if (!has_8_bit_kernels(weights)) format.refuse("none for weights of " + weights.str(), activations->str());
    check_8_bit_format(format, *activations);
  }
  check_same_element(format, *activations, weights);
  check_amax_cap(cap, amax_cap, kSmallestAmax);
  if (is_capped && (!has_arithmetic(*activations) || activations->element == Element::kE4M3Fnuz)) {
    cap.refuse("none for " + activations->str() + ", to which no device quantizes activations", describe(amax_cap));
  }
  if (!has_input_scale) return;
  if (!spans_matrices(*activations)) format.refuse("the block tensor beside input_scale", activations->str());
  if (is_capped) cap.refuse("none beside input_scale", describe(amax_cap));
}

DType code_dtype(const Format& format) {
  if (format.element == Element::kE4M3) return DType::kE4M3;
  if (format.element == Element::kE4M3Fnuz) return DType::kE4M3Fnuz;
  return format.element == Element::kE2M1 || has_zeros(format) ? DType::kUInt8 : DType::kInt8;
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

Format uncut_blocks(const Format& format, const Origin& origin) {
  Format finer = format;
  if (origin[0] != 0) finer.block_rows = std::gcd(format.block_rows, origin[0]);
  if (origin[1] != 0) finer.block_cols = std::gcd(format.block_cols, origin[1]);
  return finer;
}

std::optional<TensorView> global_scale_by_row(const Argument& argument, const QuantizedView& view) {
  if (!view.global_scale) return std::nullopt;
  Extents rows(shape_of(view.codes));
  rows.from_end(1) = 1;
  return broadcast(argument.global_scale(), *view.global_scale, rows.shape());
}

void check_quantized(const Argument& argument, const QuantizedView& view, Device device) {
  check_format(argument, view.format);
  check_dtype(argument.codes(), view.codes.dtype, {code_dtype(view.format)});
  check_view(argument.codes(), view.codes, device);
  check_layout(argument, view.format, view.scale_layout, view.codes.rank);
  check_origin(argument, view.format, view.origin);
  check_scale_storage(argument.scales(), view);
  check_view(argument.scales(), view.scales, device);
  Extents expected = blocks_of(view);
  if (view.group_index && view.format.block_cols != Format::kAll) {
    expected.from_end(1) = std::max(shape_of(view.scales).back(), std::min<int64_t>(expected.from_end(1), 1));
  }
  if (shares_scales(view)) std::fill_n(expected.begin(), view.codes.rank - 2, 1);
  check_shape(argument.scales(), shape_of(view.scales), expected.shape());
  if (view.scale_layout == ScaleLayout::kSwizzled) check_contiguous_tail(argument.scales(), view.scales, 3);
  if (view.scale_layout == ScaleLayout::kPerExpert) check_contiguous_tail(argument.scales(), view.scales, 2);
  check_experts(argument, view, device);
  check_weight_parts(argument, view, device);
}

void check_packed(const Argument& argument, const PackedWeights& weights, Device device) {
  (weights.is_weight_only ? check_format : check_8_bit_format)(argument, weights.format);
  check_origin(argument, weights.format, weights.origin);
  check_device(argument, weights.device, device);
  check_extents(argument, std::array{weights.rows, weights.cols});
  if (weights.is_weight_only) {
    check_weight_only(argument, weights);
  } else if (weights.scale_dtype != DType::kFloat32 || weights.group_order.groups != 0) {
    argument.refuse("a weight-only packing, for a scale_dtype or a group_order", "another");
  }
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
  check_writable_part(argument, view, argument.scales(), view.scales);
}

void check_writable(const Argument& argument, const QuantizedView& view) {
  check_writable(argument.codes(), view.codes);
  check_writable_scales(argument, view);
  check_writable_part(argument, view, argument.codes(), view.codes);
  if (view.zeros) check_writable_part(argument, view, argument.zeros(), *view.zeros);
  if (view.global_scale) check_writable_part(argument, view, argument.global_scale(), *view.global_scale);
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
  if (output.zeros) check_apart(argument.zeros(), *output.zeros, other, input);
  if (output.group_index) check_apart(argument.group_index(), *output.group_index, other, input);
  if (output.global_scale) check_apart(argument.global_scale(), *output.global_scale, other, input);
}

int block_extent(int32_t extent) { return extent == Format::kAll ? kWholeExtent : extent; }

bool shares_scales(const QuantizedView& view) {
  const auto matrices = [&](const TensorView& part) {
    return count_elements(shape_of(part).first(std::clamp(view.codes.rank - 2, 0, part.rank)));
  };
  return spans_matrices(view.format) && matrices(view.codes) != 1 && matrices(view.scales) == 1;
}

ScaledMatrix as_matrix(const PackedWeights& weights) {
  const Format format = uncut_blocks(weights.format, weights.origin);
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
  if (weights.is_weight_only) {
    return TensorView::contiguous(weights.data, DType::kUInt8, {WeightOnlyBuffer(weights).bytes()}, weights.device);
  }
  const ScaledMatrix w = as_matrix(weights);
  const int64_t scale_bytes = w.scales.rows * w.scales.cols * w.scales.element_bytes();
  const int64_t bytes =
      scale_bytes == 0 ? 0 : packed_scales_offset(w.packing, weights.rows, weights.cols) + scale_bytes;
  return TensorView::contiguous(weights.data, DType::kUInt8, {bytes}, weights.device);
}

}  // namespace octad::ops
