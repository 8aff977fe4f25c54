#include "operands.h"

#include <algorithm>
#include <vector>

namespace octad::fuzz {
namespace {

constexpr int64_t kMostTableEntries = 1 << 16;

bool is_8_bit(Element element) {
  return element == Element::kE4M3 || element == Element::kE4M3Fnuz || element == Element::kInt8;
}

DType code_dtype(Element element) {
  if (element == Element::kE4M3) return DType::kE4M3;
  if (element == Element::kE4M3Fnuz) return DType::kE4M3Fnuz;
  return element == Element::kE2M1 || element >= Element::kUInt2 ? DType::kUInt8 : DType::kInt8;
}

// A stack without matrices, or with a negative stride between them, gets no memory.
bool has_first(const TensorView& stack) { return stack.shape[0] > 0 && stack.strides[0] >= 0; }

// Without the first dimension of a stack. Its first matrix stands for all, since only its description is used.
TensorView first_of(TensorView view) {
  if (view.rank < 2 || view.rank > TensorView::kMaxRank) return view;
  std::shift_left(view.shape.begin(), view.shape.end(), 1);
  std::shift_left(view.strides.begin(), view.strides.end(), 1);
  --view.rank;
  return view;
}

QuantizedView first_of(QuantizedView view) {
  view.codes = first_of(view.codes);
  view.scales = first_of(view.scales);
  if (view.zeros) view.zeros = first_of(*view.zeros);
  if (view.global_scale) view.global_scale = first_of(*view.global_scale);
  if (view.group_index && view.group_index->rank == 2) view.group_index = first_of(*view.group_index);
  return view;
}

}  // namespace

Shape Operands::shape() {
  Shape shape(one_of({2, 2, 2, 3, 3, 1, 4, 5, 7, 8}));
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    shape[dim] = dim + 2 >= shape.size() || one_in(8) ? extent() : shape.size() > 4 ? 1 + below(2) : count();
  }
  return shape;
}

Format Operands::format() {
  if (one_in(4)) return Format::parse(one_of({"mxfp8", "mxfp4", "nvfp4"}));
  return format_of(one_in(2) ? static_cast<Element>(below(11)) : one_of({Element::kE4M3, Element::kInt8}));
}

Format Operands::format_of(Element element) {
  Format format{mostly(element), one_of({1, 1, 1, 128, 2, 5, 64, Format::kMaxBlockExtent}),
                one_of({128, 32, 16, 64, 1, 3, 48, 256, Format::kMaxBlockExtent}),
                mostly(one_in(4) ? ScaleType::kE8M0 : ScaleType::kFloat)};
  if (one_in(3)) {
    format.block_rows = one_of({1, Format::kAll});
    format.block_cols = Format::kAll;
  }
  format.block_rows = mostly(format.block_rows);
  format.block_cols = mostly(format.block_cols);
  return format;
}

QuantizedView Operands::quantized(const Shape& shape, const Format& format, bool is_weight) {
  QuantizedView view{memory.view(code_dtype(format.element), shape), {}, format};
  const bool has_index = (is_weight && format.block_rows == 1 && one_in(4)) || is_faulty();
  if (format.scale == ScaleType::kE8M0 && !has_index && one_in(2)) {
    view.scale_layout = one_of({ScaleLayout::kPacked, ScaleLayout::kSwizzled});
  } else if (format.block_rows == 1 && shape.size() == 2 && is_8_bit(format.element) && one_in(8)) {
    view.scale_layout = ScaleLayout::kPerExpert;
  } else if (is_weight && !has_index && one_in(4)) {
    view.origin = {below(256) % std::max(format.block_rows, 1), below(256) % std::max(format.block_cols, 1)};
  }
  view.scale_layout = mostly(view.scale_layout);
  add_scales(view, shape, has_index);
  view.origin = {mostly(view.origin[0]), mostly(view.origin[1])};

  if ((view.scale_layout == ScaleLayout::kPerExpert) != is_faulty()) {
    const int64_t experts = count();
    view.expert_offsets = integers({experts + 1}, shape[0] + 1);
    if (one_in(2)) view.expert_rows = integers({experts + below(2)}, 3);
  }
  if ((format.scale == ScaleType::kE4M3) != is_faulty()) {
    Shape by_row = shape;
    std::fill(by_row.end() - std::min<int64_t>(1 + below(2), std::ssize(by_row)), by_row.end(), 1);
    view.global_scale = memory.view(DType::kFloat32, by_row);
  }
  return view;
}

void Operands::add_scales(QuantizedView& view, const Shape& shape, bool has_index) {
  const Format& format = view.format;
  const size_t rank = shape.size();
  Shape blocks = shape;
  const auto reach = [&](size_t dim, int32_t origin) { return shape[dim] == 0 ? 0 : shape[dim] + origin; };
  blocks.back() = has_index && one_in(2) ? count() : format.col_blocks(reach(rank - 1, view.origin[1]));
  if (rank > 1) blocks[rank - 2] = format.row_blocks(reach(rank - 2, view.origin[0]));
  if (format.block_rows == Format::kAll && one_in(2)) std::ranges::fill(blocks, 1);
  if (has_index) {
    view.group_index =
        integers(rank == 3 && one_in(2) ? Shape{shape[0], shape[2]} : Shape{shape.back()}, blocks.back());
  }
  if ((format.element >= Element::kUInt2) != is_faulty()) view.zeros = memory.view(DType::kUInt8, blocks, 4);

  DType dtype = format.scale == ScaleType::kE8M0 ? one_of({DType::kUInt8, DType::kFloat32}) : DType::kE4M3;
  if (format.scale == ScaleType::kFloat) dtype = one_in(2) ? float_dtype() : DType::kFloat32;
  if (view.scale_layout == ScaleLayout::kPacked || view.scale_layout == ScaleLayout::kSwizzled) {
    blocks.back() = (blocks.back() + 3) / 4;
    dtype = view.scale_layout == ScaleLayout::kPacked ? DType::kInt32 : DType::kUInt8;
  }
  if (view.scale_layout == ScaleLayout::kSwizzled && rank > 1) {
    blocks[rank - 2] = (blocks[rank - 2] + 127) / 128;
    blocks.push_back(512);
  }
  const bool is_dense = view.scale_layout >= ScaleLayout::kSwizzled && !one_in(8);
  view.scales = is_dense ? memory.dense_view(dtype, blocks) : memory.view(dtype, blocks);
}

Grouping Operands::grouping(const QuantizedView& w) {
  const bool is_stack = w.codes.rank == 3;
  Grouping result;
  if (!w.group_index) return is_faulty() ? Grouping{{count(), extent(), 32}, integers({extent()}, 4)} : result;

  const TensorView& index = *w.group_index;
  const int64_t cols = std::clamp<int64_t>(w.codes.shape[is_stack ? 2 : 1], 0, INT32_MAX);
  const int64_t groups = mostly(w.scales.shape[is_stack ? 2 : 1]);
  GroupOrder& order = result.order;
  if (!memory.attempt([&] { order = order_groups(index, groups); })) order = {groups, (cols + 127) / 128 * 256, 32};
  order = {mostly(order.groups), mostly(order.cols), mostly(order.group_cols)};

  // The table is as large as the order says.
  std::vector<int32_t> table;
  if (order.cols <= kMostTableEntries || order.cols > INT32_MAX) {
    const bool has_rows = index.rank != 2 || has_first(index);
    if (has_rows) memory.attempt([&] { table = group_table(first_of(index), order); });
  }
  const int64_t room = std::clamp<int64_t>(order.cols, 0, INT32_MAX);
  const int64_t entries = order.groups == 0 ? 0 : room + room / std::max(order.group_cols, 1) + cols;
  if (is_stack) {
    const std::vector<int32_t> each = table;
    for (int64_t i = 1; i < std::min<int64_t>(w.codes.shape[0], 9); ++i)
      table.insert(table.end(), each.begin(), each.end());
  }
  if (!is_faulty()) {
    result.table =
        memory.dense_view(DType::kInt32, is_stack ? Shape{w.codes.shape[0], entries} : Shape{entries}, table);
  }
  return result;
}

PackedWeights Operands::packing(const QuantizedView& w, const GroupOrder& order) {
  PackedWeights packing{nullptr, w.codes.device, w.codes.shape[0], w.codes.shape[1], w.format, w.origin};
  if ((!is_8_bit(w.format.element) || w.group_index || one_in(4)) != is_faulty()) {
    memory.attempt([&] { packing = weight_only_packing(w, order); });
  }
  packing.rows = mostly(packing.rows);
  packing.cols = mostly(packing.cols);
  packing.scale_dtype = one_in(8) ? DType::kFloat32 : mostly(packing.scale_dtype);
  if (is_faulty()) packing.format = format();
  return packing;
}

PackedWeights Operands::packed(const QuantizedView& w, const Grouping& grouping) {
  PackedWeights packed = packing(w, grouping.order);
  const size_t alignment = is_faulty() ? 8 : PackedWeights::kAlignmentBytes;
  size_t bytes = 0;
  memory.attempt([&] { bytes = packed_bytes(packed); });
  packed.data = memory.allocate(bytes, alignment);
  memory.attempt([&] { pack_weights(w, packed, {}, grouping.table); });
  return packed;
}

ExpertStack Operands::stack(const Shape& shape, const std::optional<Format>& format, DType dtype) {
  ExpertStack stack{.biases = maybe_floats({shape[0], shape[1]})};
  if (!format) {
    stack.weights = memory.view(dtype == DType::kFloat32 ? DType::kFloat16 : dtype, shape);
    return stack;
  }
  const QuantizedView view = quantized(shape, *format, true);
  const Grouping groups = grouping(view);
  if (one_in(2)) return {view, stack.biases, groups.order, groups.table};

  const QuantizedView first = first_of(view);
  PackedStack packed{packing(first, groups.order), mostly(shape[0])};
  size_t bytes = 0;
  memory.attempt([&] { bytes = packed.stride_bytes(); });
  if (__builtin_mul_overflow(bytes, packed.experts, &bytes)) bytes = SIZE_MAX;
  packed.first.data = memory.allocate(bytes, PackedWeights::kAlignmentBytes);
  const std::optional<TensorView> table = groups.table ? std::optional(first_of(*groups.table)) : std::nullopt;
  memory.attempt([&] { static_cast<void>(packed[mostly(packed.experts / 2)]); });
  const bool has_all = has_first(view.codes) && has_first(view.scales) && has_first(view.zeros.value_or(view.codes)) &&
                       has_first(view.global_scale.value_or(view.codes)) &&
                       has_first(view.group_index.value_or(view.codes)) && has_first(groups.table.value_or(view.codes));
  for (int64_t expert = 0; has_all && expert < std::min<int64_t>(packed.experts, 9); ++expert) {
    memory.attempt([&] { pack_weights(first, packed[expert], {}, table); });
  }
  stack.weights = packed;
  return stack;
}

}  // namespace octad::fuzz
