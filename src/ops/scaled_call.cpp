#include "ops/scaled_call.h"

#include "ops/matmul_arguments.h"

namespace octad::ops {

using namespace matmul_arguments;

ScaledCall::ScaledCall(const MatmulArgs& args) : device_(device_of(args)) {
  read_weights(args);
  read_activations(args);
  if (args.group_table || args.group_order.groups != 0) kGroupTable.refuse("none for these weights", "one");
  read_result(args, w_.matrix.values.rows, w_.matrix.values.cols, product_.bias, product_.out);
}

size_t ScaledCall::workspace_bytes(const Context& context) const {
  if (is_empty()) return 0;
  Scratch scratch;
  const Product product = prepare(scratch);
  return scratch.taken_bytes() + product_workspace_bytes(device_, product, context);
}

void ScaledCall::run(const Context& context, const WorkspaceSource& source) const {
  Scratch scratch(with_workspace(context, workspace_bytes(context), source));
  const Product product = prepare(scratch);
  run_product(device_, product, scratch.rest());
}

std::string ScaledCall::explain(const Context& context) const {
  Scratch scratch;
  return explain_product(device_, prepare(scratch), context) +
         (quantizes_first() ? "; activations quantized first" : "");
}

void ScaledCall::read_weights(const MatmulArgs& args) {
  if (const auto* packed = std::get_if<PackedWeights>(&args.w)) {
    check_packed(kW, *packed, device_);
    w_.matrix = as_matrix(*packed);
    return;
  }
  const auto& w = std::get<QuantizedView>(args.w);
  check_quantized(kW, w, device_);
  if (w.codes.rank != 2) kW.refuse("shape [N, K]", describe(shape_of(w.codes)));
  w_ = ScaledOperand::joined(kW, w);
}

void ScaledCall::read_activations(const MatmulArgs& args) {
  if (const auto* floats = std::get_if<TensorView>(&args.a)) {
    check_floats(kA, *floats, device_);
    a_.matrix.values = as_matrix(kA, *floats);
  } else {
    const auto& a = std::get<QuantizedView>(args.a);
    check_quantized(kA, a, device_);
    if (a.group_index) kA.group_index().refuse("none", "a tensor");
    check_same_element(kA, a.format, format_of_w(args));
    a_ = ScaledOperand::joined(kA, a);
  }
  check_activation_options(args, device_);
  product_.quantize_a = args.activations.has_value();
  if (args.activations) product_.activations = activation_format(*args.activations, args.input_scale, args.amax_cap);
}

bool ScaledCall::quantizes_first() const {
  const Matrix& codes = w_.matrix.values;
  return device_.kind == DeviceKind::kCpu && product_.quantize_a && codes.dtype == DType::kInt8 && codes.cols > 0;
}

Product ScaledCall::prepare(Scratch& scratch) const {
  Product product = product_;
  product.a = a_.prepare(device_, scratch);
  product.w = w_.prepare(device_, scratch);
  if (!quantizes_first()) return product;
  const ActivationFormat& format = product.activations;
  product.a = {
      scratch.take(DType::kInt8, product.m(), product.k()),
      scratch.take(DType::kFloat32, ceil_div(product.m(), format.block_rows), ceil_div(product.k(), format.block_cols)),
      format.block_rows, format.block_cols};
  product.quantize_a = false;
  const Quantization quantization = format.of(a_.matrix.values, product.a);
  if (scratch.runs()) ops::run(device_, quantization, scratch.rest());
  scratch.take(static_cast<int64_t>(ops::workspace_bytes(device_, quantization)));
  return product;
}

}  // namespace octad::ops
