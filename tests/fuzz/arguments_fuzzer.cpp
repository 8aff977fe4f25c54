// Any bytes as the arguments of a public function, or of one that the binding calls: it throws ArgumentError, or stays
// within the memory of its views.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <variant>

#include "octad/octad.h"
#include "operands.h"
#include "ops/quirks.h"

namespace octad::fuzz {
namespace {

Shape with_last(Shape shape, int64_t extent) {
  shape.back() = extent;
  return shape;
}

RmsNorm norm_of(Operands& make, const Shape& shape, DType dtype) {
  RmsNorm norm{make.floats({shape.back()}), make.mostly(1e-6f)};
  if (make.one_in(2)) norm.residual = make.memory.view(dtype, shape);
  return norm;
}

void call_members(Operands& make) {
  const Format format = make.format();
  make.memory.attempt([&] { static_cast<void>(format.bits()); });
  make.memory.attempt([&] { Format::parse(format.str()); });
  const TensorView view = make.floats(make.shape());
  make.memory.attempt([&] { static_cast<void>(view.row_stride()); });
  make.memory.attempt([&] { kernel_family(view.device); });
  name(view.device);
  name(view.dtype);
  TensorView::contiguous(nullptr, view.dtype, {make.any_integer(), make.any_integer(), make.any_integer()});
}

ops::QuantizeVariant quantize_options(Operands& make, const Shape& shape, const QuantizedView& out) {
  ops::QuantizeVariant options;
  options.amax_floor = make.mostly(options.amax_floor);
  options.amax_cap = make.one_in(8) ? 1 : make.mostly(options.amax_cap);
  for (bool* flag : {&options.truncates, &options.skips_non_finite, &options.uses_reciprocal, &options.multiplies,
                     &options.clips, &options.fills_range, &options.divides, &options.rounds_ties_down}) {
    *flag = make.one_in(16);
  }
  if (make.one_in(4)) {
    const Shape grid{out.format.col_blocks(shape.back())};
    *make.one_of({&options.scale, &options.scale_floor, &options.amax_caps}) =
        make.one_in(4) ? out.scales : make.memory.view(DType::kFloat32, make.one_in(2) ? grid : Shape{1});
  }
  if (make.one_in(8)) options.row_counts = make.integers({shape.size() == 3 ? shape[0] : 1}, 130);
  return options;
}

void call_quantize(Operands& make) {
  const Shape shape = make.shape();
  const QuantizedView out = make.quantized(shape, make.format(), false);
  ops::QuantizeVariant options = quantize_options(make, shape, out);
  const bool is_gated = make.one_in(8);
  const TensorView x = make.floats(with_last(shape, shape.back() * (is_gated ? 2 : 1)));
  if (is_gated) options.producer = SiluMul{};
  if (make.one_in(8)) options.producer = norm_of(make, shape, x.dtype);
  make.memory.attempt([&](const Context&) { return quantize_workspace_bytes(x, out, options); },
                      [&](const Context& context) { quantize(x, out, context, options); });
}

void call_dequantize(Operands& make) {
  const Shape shape = make.shape();
  const QuantizedView q = make.quantized(shape, make.format(), true);
  const TensorView out = make.floats(shape);
  const TensorView findings = make.memory.view(DType::kInt64, {3});
  make.memory.attempt([&] { dequantize(q, out); });
  make.memory.attempt([&] { ops::dequantize(q, out, {}, true); });
  make.memory.attempt([&] { find_out_of_range(q, findings); });
}

void call_convert(Operands& make) {
  const Shape shape = make.shape();
  const QuantizedView q = make.quantized(shape, make.format(), true);
  Format format = make.one_in(2) ? make.format_of(q.format.element) : q.format;
  if (make.one_in(8)) format.element = Element::kE4M3Fnuz;
  QuantizedView out = make.quantized(shape, format, make.one_in(2));
  if (make.one_in(4) && size_bytes(out.codes.dtype) == size_bytes(q.codes.dtype)) {
    const DType dtype = out.codes.dtype;
    out.codes = q.codes;
    out.codes.dtype = dtype;
  }
  if (!make.is_faulty()) {
    out.zeros = q.zeros;
    out.group_index = q.group_index;
    out.global_scale = q.global_scale;
    out.origin = make.one_in(2) ? out.origin : q.origin;
  }
  make.memory.attempt([&] { convert(q, out); });
}

void call_norm(Operands& make) {
  const Shape shape = make.shape();
  const TensorView x = make.floats(shape);
  const RmsNorm norm = norm_of(make, shape, x.dtype);
  const TensorView out = make.one_in(4) ? x : make.memory.view(x.dtype, shape);
  make.memory.attempt([&] { rms_norm(x, norm, out); });
}

void call_norm_variant(Operands& make) {
  const Shape shape = make.shape();
  const Shape row{shape.back()};
  ops::NormVariant args{make.floats(shape), make.maybe_floats(shape), make.maybe_floats(shape), make.maybe_floats(row),
                        make.maybe_floats(row)};
  args.out = make.one_in(4) ? args.x : make.floats(shape);
  args.sum = make.one_in(4) ? args.residual : make.maybe_floats(shape);
  args.eps = make.mostly(args.eps);
  args.weight_offset = make.mostly(args.weight_offset);
  if (make.one_in(4)) args.measured_cols = make.mostly(make.extent());
  args.centres = make.one_in(2);
  args.normed_dtype = make.float_dtype();
  make.memory.attempt([&] { ops::normalize(args, {}); });
}

void call_rotary(Operands& make) {
  const Shape heads{make.extent(), make.count(), make.extent()};
  const Shape table{make.extent(), std::min(heads[2], make.extent()) / 2 * 2};
  RotaryArgs args{make.integers({heads[0]}, table[0]), make.floats(heads)};
  if (make.one_in(2)) args.key = make.memory.view(args.query.dtype, {heads[0], make.count(), heads[2]});
  args.table = make.floats(table);
  args.pairing = make.mostly(make.one_of({Pairing::kHalves, Pairing::kNeighbours}));
  if (make.one_in(2)) args.offsets = make.integers({heads[0]}, 3);
  make.memory.attempt([&] { rotary(args); });

  Yarn yarn{.original_positions = make.mostly<int64_t>(64), .factor = make.one_of({1.0, 40.0})};
  for (double* value : {&yarn.base, &yarn.factor, &yarn.extrapolation_factor, &yarn.attention_factor, &yarn.beta_fast,
                        &yarn.beta_slow, &yarn.mscale, &yarn.mscale_all_dim}) {
    *value = make.mostly(*value);
  }
  make.memory.attempt([&] { fill_rotary_table(yarn, args.table); });
}

void call_bit_packing(Operands& make) {
  const BitLayout layout{make.mostly(make.one_of({4, 4, 1, 2, 3, 5, 6, 7, 8})),
                         make.mostly(static_cast<BitLayout::Dimension>(make.below(2))),
                         make.mostly(static_cast<BitLayout::Order>(make.one_in(4))), make.mostly(make.below(2)),
                         make.one_in(4)};
  const DType word = make.mostly(make.one_of({DType::kInt32, DType::kUInt8}));
  Shape shape = make.shape();
  const TensorView codes = make.memory.view(make.one_of({DType::kInt8, DType::kUInt8}), shape);
  int64_t& extent = *(shape.end() - (layout.dimension == BitLayout::Dimension::kRows && shape.size() > 1 ? 2 : 1));
  make.memory.attempt([&] { extent = packed_extent(make.mostly(extent), layout.bits, word); });
  const TensorView words = make.memory.view(word, shape);
  make.memory.attempt([&] { pack_bits(codes, words, layout); });
  make.memory.attempt([&] { unpack_bits(words, codes, layout); });
}

void call_weight_packing(Operands& make) {
  const Shape shape{make.extent(), make.extent()};
  const QuantizedView w = make.quantized(shape, make.format(), true);
  const PackedWeights packed = make.packed(w, make.grouping(w));
  const QuantizedView out = make.one_in(2) ? make.quantized(shape, w.format, true) : w;
  make.memory.attempt([&] { unpack_weights(packed, out); });
}

std::variant<TensorView, QuantizedView> activations(Operands& make, const Shape& shape, Element element, DType dtype) {
  if (make.one_in(4)) return make.quantized(shape, make.format_of(element), make.one_in(4));
  return make.memory.view(dtype, shape);
}

std::optional<TensorView> input_scale(Operands& make, const std::optional<Format>& format) {
  const bool fits = format && format->block_rows == Format::kAll && make.one_in(2);
  return fits != make.is_faulty() ? std::optional(make.memory.view(DType::kFloat32, {1})) : std::nullopt;
}

std::optional<Format> activation_format(Operands& make, const Format& weights) {
  if (!make.one_in(3)) return std::nullopt;
  return make.one_in(4) ? weights : make.format_of(weights.element);
}

void call_matmul(Operands& make) {
  const Shape shape = make.shape();
  const int64_t n = make.extent();
  const QuantizedView w = make.quantized({n, shape.back()}, make.format(), true);
  const Grouping grouping = make.grouping(w);
  MatmulArgs args{activations(make, shape, w.format.element, make.float_dtype()), w, make.floats(with_last(shape, n)),
                  make.maybe_floats({n}), activation_format(make, w.format)};
  args.input_scale = input_scale(make, args.activations);
  args.amax_cap = make.one_in(16) ? 1 : make.mostly(args.amax_cap);
  const bool is_packed = make.one_in(2);
  if (is_packed) args.w = make.packed(w, grouping);
  if (is_packed == make.is_faulty()) {
    args.group_order = grouping.order;
    args.group_table = grouping.table;
  }
  make.memory.attempt([&] { explain_matmul(args); });
  make.memory.attempt([&](const Context& context) { return matmul_workspace_bytes(args, context); },
                      [&](const Context& context) { matmul(args, context); });
}

std::optional<Format> expert_format(Operands& make) {
  return make.one_in(8) ? std::nullopt : std::optional(make.format());
}

int64_t expert_count(Operands& make) { return make.one_in(16) ? make.one_of({256, 4096, 4097}) : make.count(); }

void call_grouped_matmul(Operands& make) {
  const Shape w{expert_count(make), make.extent(), make.extent()};
  const int64_t rows = make.extent();
  const std::optional<Format> format = expert_format(make);
  const DType dtype = make.float_dtype();
  GroupedMatmulArgs args{.w = make.stack(w, format, dtype)};
  const int kind = make.below(3);
  if ((kind == 0) != make.is_faulty()) args.offsets = make.integers({w[0] + make.below(2)}, rows + 1);
  if ((kind == 1) != make.is_faulty()) args.expert_ids = make.integers({rows}, w[0] + 1);
  if ((kind == 2) != make.is_faulty()) args.row_counts = make.integers({w[0]}, rows + 1);
  const Shape shape = kind == 2 ? Shape{w[0], rows, w[2]} : Shape{rows, w[2]};
  args.a = activations(make, shape, format.value_or(Format{}).element, dtype);
  args.out = make.floats(with_last(shape, w[1]));
  args.expected_rows = make.mostly(make.count());
  make.memory.attempt([&] { explain_grouped_matmul(args); });
  make.memory.attempt([&](const Context& context) { return grouped_matmul_workspace_bytes(args, context); },
                      [&](const Context& context) { grouped_matmul(args, context); });
}

void call_experts(Operands& make) {
  const Shape shape = make.shape();
  const Shape down{expert_count(make), shape.back(), make.extent()};
  const Shape choices = with_last(shape, make.one_in(32) ? make.extent() : make.count());
  const std::optional<Format> format = expert_format(make);
  const DType dtype = make.float_dtype();
  ExpertsArgs args{make.memory.view(dtype, shape), make.integers(choices, down[0] + 1), make.floats(choices),
                   make.stack({down[0], 2 * down[2], down[1]}, format, dtype),
                   make.stack(down, make.one_in(8) ? expert_format(make) : format, dtype)};
  args.out = make.one_in(4) ? args.x : make.memory.view(dtype, shape);
  args.activations = activation_format(make, format.value_or(Format{}));
  args.gate_up_input_scale = input_scale(make, args.activations);
  args.down_input_scale = input_scale(make, args.activations);
  for (float* value : {&args.amax_cap, &args.limit, &args.alpha, &args.up_offset}) {
    *value = make.one_in(16) ? 2 : make.mostly(*value);
  }
  args.first_expert = make.mostly<int64_t>(make.below(2));
  args.total_experts = make.mostly<int64_t>(0);
  make.memory.attempt([&] { explain_experts(args); });
  make.memory.attempt([&](const Context& context) { return experts_workspace_bytes(args, context); },
                      [&](const Context& context) { experts(args, context); });
}

}  // namespace
}  // namespace octad::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it by this name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace octad::fuzz;
  Operands make({data, size});
  setenv("OCTAD_CPU_ISA", make.one_in(8) ? "scalar" : "", 1);
  make.one_of({call_members, call_quantize, call_quantize, call_dequantize, call_convert, call_norm, call_norm_variant,
               call_rotary, call_bit_packing, call_weight_packing, call_matmul, call_matmul, call_grouped_matmul,
               call_experts})(make);
  return 0;
}
