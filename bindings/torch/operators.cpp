// The operators `torch.ops.octad.*`. Each allocates its own workspace, and the most used ones their results, so that a
// layer costs one dispatch. python/octad/_ops.py has their fake implementations.
#include <torch/csrc/stable/library.h>

#include <array>
#include <cmath>
#include <optional>
#include <string>
#include <tuple>

#include "boxing.h"
#include "format_handle.h"
#include "octad/octad.h"
#include "operands.h"
#include "ops/quantized.h"
#include "ops/quirks.h"
#include "tensors.h"

namespace octad::binding {
namespace {

using OptionalNumber = std::optional<double>;

std::tuple<Tensor, Tensor> quantize(const Tensor& x, int64_t handle) {
  constexpr Argument kX{"quantize", "x"};
  Temporaries temporaries;
  const TensorView floats = temporaries.readable(kX, x);
  const Format format = format_of(handle);
  const DType scale_dtype = format.scale == ScaleType::kE8M0 ? DType::kUInt8 : DType::kFloat32;
  const Shape shape = shape_of(kX, x);
  const Operand codes = allocate(shape, ops::code_dtype(format), floats.device);
  const Operand scales = allocate(ops::scales_shape(shape, format).shape(), scale_dtype, floats.device);
  ops::quantize(floats, {codes.view, scales.view, format}, {}, context_on(floats.device),
                temporaries.workspace_on(floats.device));
  return {codes.tensor, scales.tensor};
}

RmsNorm norm_of(std::string_view operation, const Tensor& weight, double eps, const OptionalTensor& residual,
                Temporaries& temporaries) {
  return {temporaries.readable({operation, "weight"}, weight), static_cast<float>(eps),
          view_of({operation, "residual"}, residual)};
}

/// A weight asks for the norm.
struct Producer {
  using Arguments = Run<bool, OptionalTensor, double, OptionalTensor>;

  bool is_silu_mul;
  OptionalTensor weight;
  double eps;
  OptionalTensor residual;

  [[nodiscard]] std::string_view operation() const {
    return is_silu_mul ? "silu_mul_quantize" : weight ? "rms_norm_quantize" : "quantize";
  }
};

struct Rule {
  using Arguments = Run<OptionalTensor, OptionalTensor, OptionalNumber, OptionalNumber, bool, bool, bool,
                        OptionalTensor, bool, OptionalTensor>;

  OptionalTensor scale;
  OptionalTensor scale_floor;
  OptionalNumber amax_floor;
  OptionalNumber amax_cap;
  bool truncates;
  bool skips_non_finite;
  bool uses_reciprocal;
  OptionalTensor amax_caps;
  bool multiplies;
  OptionalTensor row_counts;
};

void quantize_out(const Tensor& x, const Producer& producer, const Rule& rule, const Quantized& out) {
  const std::string_view operation = producer.operation();
  Temporaries temporaries;
  ops::QuantizeVariant options{.scale = temporaries.readable({operation, "scale"}, rule.scale),
                               .scale_floor = temporaries.readable({operation, "scale_floor"}, rule.scale_floor),
                               .amax_caps = temporaries.readable({operation, "amax_caps"}, rule.amax_caps),
                               .truncates = rule.truncates,
                               .skips_non_finite = rule.skips_non_finite,
                               .uses_reciprocal = rule.uses_reciprocal,
                               .multiplies = rule.multiplies,
                               .row_counts = temporaries.readable({operation, "row_counts"}, rule.row_counts)};
  if (rule.amax_floor) options.amax_floor = static_cast<float>(*rule.amax_floor);
  if (rule.amax_cap) options.amax_cap = static_cast<float>(*rule.amax_cap);
  if (producer.is_silu_mul) {
    options.producer = SiluMul{};
  } else if (producer.weight) {
    options.producer = norm_of(operation, *producer.weight, producer.eps, producer.residual, temporaries);
  }
  const Argument result{operation, "out"};
  const TensorView floats = temporaries.readable({operation, "x"}, x);
  ops::quantize(floats,
                out.encoding.of(result, view_of(result.codes(), out.codes), view_of(result.scales(), out.scales)),
                options, context_on(floats.device), temporaries.workspace_on(floats.device));
}

std::tuple<Tensor, Tensor> quantize_with(const Tensor& x, const Producer& producer, const Rule& rule,
                                         const Encoding& encoding, ScalarType scale_dtype, int64_t column_multiple) {
  const Argument input{producer.operation(), "x"};
  const Device device = device_of(input, x);
  const Format format = format_of(encoding.format);
  Extents shape(shape_of(input, x));
  if (producer.is_silu_mul) shape.from_end(1) /= 2;
  const Extents blocks = ops::scales_shape(shape.shape(), format, static_cast<ScaleLayout>(encoding.layout));
  const DType stored = dtype_of({input.operation, "scale_dtype"}, scale_dtype);
  const Quantized out{allocate(shape.shape(), ops::code_dtype(format), device).tensor,
                      allocate_scales(blocks.shape(), stored, device, column_multiple), encoding};
  quantize_out(x, producer, rule, out);
  return {out.codes, out.scales};
}

Tensor dequantize(const Weights& q, ScalarType dtype, bool shifts_after_scaling) {
  constexpr Argument kQ{"dequantize", "q"};
  Temporaries temporaries;
  const QuantizedView view = q.readable(kQ, temporaries);
  const Operand out = allocate(shape_of(kQ, q.q.codes), dtype_of({"dequantize", "dtype"}, dtype), view.codes.device);
  ops::dequantize(view, out.view, context_on(out.view.device), shifts_after_scaling);
  return out.tensor;
}

/// Without `codes`, the result shares those of `q`.
void convert(const Weights& q, const OptionalTensor& codes, const Tensor& scales, const Encoding& encoding,
             int64_t origin) {
  constexpr Argument kOut{"convert", "out"};
  Temporaries temporaries;
  const QuantizedView from = q.readable({"convert", "q"}, temporaries);
  QuantizedView to =
      encoding.of(kOut, view_of(kOut.codes(), codes).value_or(from.codes), view_of(kOut.scales(), scales));
  to.zeros = from.zeros;
  to.group_index = from.group_index;
  to.global_scale = from.global_scale;
  to.origin = pair_of(origin);
  octad::convert(from, to, context_on(from.codes.device));
}

void rms_norm(const Tensor& x, const Tensor& weight, double eps, const OptionalTensor& residual, const Tensor& out) {
  Temporaries temporaries;
  const TensorView floats = temporaries.readable({"rms_norm", "x"}, x);
  octad::rms_norm(floats, norm_of("rms_norm", weight, eps, residual, temporaries), view_of({"rms_norm", "out"}, out),
                  context_on(floats.device));
}

struct NormOptions {
  using Arguments = Run<double, double, std::optional<int64_t>, bool>;

  double eps;
  double weight_offset;
  std::optional<int64_t> measured_cols;
  bool centres;
};

void normalize(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& addend,
               const OptionalTensor& weight, const OptionalTensor& bias, const NormOptions& options, const Tensor& out,
               const OptionalTensor& sum, ScalarType normed_dtype) {
  Temporaries temporaries;
  const ops::NormVariant args{.x = temporaries.readable({"norm", "x"}, x),
                              .residual = temporaries.readable({"norm", "residual"}, residual),
                              .addend = temporaries.readable({"norm", "addend"}, addend),
                              .weight = temporaries.readable({"norm", "weight"}, weight),
                              .bias = temporaries.readable({"norm", "bias"}, bias),
                              .out = view_of({"norm", "out"}, out),
                              .sum = view_of({"norm", "sum"}, sum),
                              .eps = static_cast<float>(options.eps),
                              .weight_offset = static_cast<float>(options.weight_offset),
                              .measured_cols = options.measured_cols,
                              .centres = options.centres,
                              .normed_dtype = dtype_of({"norm", "normed_dtype"}, normed_dtype)};
  ops::normalize(args, context_on(args.x.device));
}

void rotary(const Tensor& positions, const Tensor& query, const OptionalTensor& key, const Tensor& table,
            bool pairs_neighbours, const OptionalTensor& offsets) {
  Temporaries temporaries;
  const RotaryArgs args{.positions = temporaries.readable({"rotary", "positions"}, positions),
                        .query = view_of({"rotary", "query"}, query),
                        .key = view_of({"rotary", "key"}, key),
                        .table = temporaries.readable({"rotary", "table"}, table),
                        .pairing = pairs_neighbours ? Pairing::kNeighbours : Pairing::kHalves,
                        .offsets = temporaries.readable({"rotary", "offsets"}, offsets)};
  octad::rotary(args, context_on(args.query.device));
}

struct YarnArguments : Yarn {
  using Arguments = Run<double, int64_t, double, double, double, double, double, double, double>;
};

void rotary_table(const YarnArguments& yarn, const Tensor& out) {
  fill_rotary_table(yarn, view_of({"rotary_table", "out"}, out));
}

Operand allocate_product(Shape a, int64_t n, DType dtype, Device device) {
  Extents shape(a);
  shape.from_end(1) = n;
  return allocate(shape.shape(), dtype, device);
}

/// `a` holds floats if it has no scales.
struct Factors {
  using Arguments = Run<Tensor, OptionalTensor, Encoding, Weights, OptionalTensor, int64_t, bool>;

  Tensor a;
  OptionalTensor a_scales;
  Encoding a_encoding;
  Weights w;
  OptionalTensor bias;
  int64_t activations;
  bool batch_invariant;
};

constexpr Argument kA{"matmul", "a"};
constexpr Argument kW{"matmul", "w"};

void matmul_out(const Factors& factors, const Tensor& out) {
  Temporaries temporaries;
  const QuantizedView w = factors.w.readable(kW, temporaries);
  const TensorView a = temporaries.readable_rows(kA, factors.a);
  MatmulArgs args{.a = a,
                  .w = w,
                  .out = view_of({"matmul", "out"}, out),
                  .bias = temporaries.readable({"matmul", "bias"}, factors.bias),
                  .activations = optional_format_of(factors.activations)};
  if (factors.w.group_index && w.codes.rank == 2) {
    const TensorView index = temporaries.on_cpu(kW.group_index(), *factors.w.group_index);
    args.group_order = order_groups(index, ops::shape_of(w.scales).back());
    args.group_table = temporaries.copy_to(w.codes.device, group_table(index, args.group_order));
  }
  if (factors.a_scales) args.a = factors.a_encoding.of(kA, a, temporaries.readable(kA.scales(), *factors.a_scales));
  ops::matmul(args, context_on(w.codes.device, factors.batch_invariant), temporaries.workspace_on(w.codes.device));
}

Tensor matmul(const Factors& factors, ScalarType out_dtype) {
  const Shape w = shape_of(kW, factors.w.q.codes);
  if (w.size() != 2) kW.refuse("shape [N, K]", ops::describe(w));
  const Operand out = allocate_product(shape_of(kA, factors.a), w[0], dtype_of({"matmul", "out_dtype"}, out_dtype),
                                       device_of(kW, factors.w.q.codes));
  matmul_out(factors, out.tensor);
  return out.tensor;
}

Tensor linear(const Tensor& x, const Packed& packed, const OptionalTensor& bias, int64_t activations,
              const OptionalTensor& input_scale, OptionalNumber amax_cap, bool batch_invariant) {
  constexpr Argument kX{"Linear", "x"};
  Temporaries temporaries;
  const PackedWeights w = packed.view({"Linear", "weight"});
  const TensorView floats = temporaries.readable_rows(kX, x);
  const Shape shape = shape_of(kX, x);
  // The core refuses these too, but under the names of `matmul`.
  ops::check_device(kX, floats.device, w.device);
  if (shape.back() != w.cols) kX.refuse("shape [..., " + std::to_string(w.cols) + "]", ops::describe(shape));

  const Operand out = allocate_product(shape, w.rows, floats.dtype, w.device);
  const MatmulArgs args{.a = floats,
                        .w = w,
                        .out = out.view,
                        .bias = temporaries.readable({"Linear", "bias"}, bias),
                        .activations = optional_format_of(activations),
                        .input_scale = view_of({"Linear", "input_scale"}, input_scale),
                        .amax_cap = static_cast<float>(amax_cap.value_or(INFINITY))};
  ops::matmul(args, context_on(w.device, batch_invariant), temporaries.workspace_on(w.device));
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY(octad, library) {
  const auto define = [&](const std::string& schema) { library.def(schema.c_str()); };
  const std::string producer = "bool is_silu_mul, Tensor? weight, float eps, Tensor(a!)? residual";
  const std::string rule =
      "Tensor? scale, Tensor? scale_floor, float? amax_floor, float? amax_cap, bool truncate, bool skip_non_finite, "
      "bool reciprocal, Tensor? amax_caps, bool multiply, Tensor? row_counts";
  const std::string factors = "Tensor a, Tensor? a_scales, " + Encoding::schema("a") + ", " + Weights::schema("w") +
                              ", Tensor? bias, int activations, bool batch_invariant";
  define("quantize(Tensor x, int format) -> (Tensor, Tensor)");
  define("quantize_with(Tensor x, " + producer + ", " + rule + ", " + Encoding::schema("out") +
         ", ScalarType scale_dtype, int column_multiple) -> (Tensor, Tensor)");
  define("quantize_out(Tensor x, " + producer + ", " + rule + ", Tensor(b!) out, Tensor(c!) out_scales, " +
         Encoding::schema("out") + ") -> ()");
  define("dequantize(" + Weights::schema("q") + ", ScalarType dtype, bool shifts_after_scaling) -> Tensor");
  define("convert(" + Weights::schema("q") + ", Tensor(a!)? out, Tensor(b!) out_scales, " + Encoding::schema("out") +
         ", int out_origin) -> ()");
  define("rms_norm(Tensor x, Tensor weight, float eps, Tensor(a!)? residual, Tensor(b!) out) -> ()");
  define(
      "normalize(Tensor x, Tensor? residual, Tensor? addend, Tensor? weight, Tensor? bias, float eps, "
      "float weight_offset, int? measured_cols, bool centres, Tensor(a!) out, Tensor(b!)? sum, "
      "ScalarType normed_dtype) -> ()");
  define(
      "rotary(Tensor positions, Tensor(a!) query, Tensor(b!)? key, Tensor table, bool pairs_neighbours, "
      "Tensor? offsets) -> ()");
  define(
      "rotary_table(float base, int original_positions, float factor, float extrapolation_factor, "
      "float attention_factor, float beta_fast, float beta_slow, float mscale, float mscale_all_dim, "
      "Tensor(a!) out) -> ()");
  define("matmul(" + factors + ", ScalarType out_dtype) -> Tensor");
  define("matmul_out(" + factors + ", Tensor(a!) out) -> ()");
  define("linear(Tensor x, " + Packed::schema("Tensor") +
         ", Tensor? bias, int activations, Tensor? input_scale, float? amax_cap, bool batch_invariant) -> Tensor");
}

// One kernel for all devices: the core picks the back end, and refuses a mixture.
STABLE_TORCH_LIBRARY_IMPL(octad, CompositeExplicitAutograd, library) {
  library.impl("quantize", boxed<quantize>);
  library.impl("quantize_with", boxed<quantize_with>);
  library.impl("quantize_out", boxed<quantize_out>);
  library.impl("dequantize", boxed<dequantize>);
  library.impl("convert", boxed<convert>);
  library.impl("rms_norm", boxed<rms_norm>);
  library.impl("normalize", boxed<normalize>);
  library.impl("rotary", boxed<rotary>);
  library.impl("rotary_table", boxed<rotary_table>);
  library.impl("matmul", boxed<matmul>);
  library.impl("matmul_out", boxed<matmul_out>);
  library.impl("linear", boxed<linear>);
}

}  // namespace octad::binding
