#include "ops/matmul_arguments.h"

#include <array>

#include "ops/product_steps.h"

namespace octad::ops::matmul_arguments {
namespace {

const TensorView& values_of_a(const MatmulArgs& args) {
  const auto* quantized = std::get_if<QuantizedView>(&args.a);
  return quantized != nullptr ? quantized->codes : std::get<TensorView>(args.a);
}

}  // namespace

Device device_of(const MatmulArgs& args) {
  const auto* packed = std::get_if<PackedWeights>(&args.w);
  return packed != nullptr ? packed->device : std::get<QuantizedView>(args.w).codes.device;
}

const Format& format_of_w(const MatmulArgs& args) {
  return std::visit([](const auto& w) -> const Format& { return w.format; }, args.w);
}

void check_activation_options(const MatmulArgs& args, Device device) {
  if (args.activations && std::holds_alternative<QuantizedView>(args.a)) {
    kActivations.refuse("none, since a is quantized already", args.activations->str());
  }
  check_activations(kA.operation, format_of_w(args), args.activations, args.input_scale.has_value(), args.amax_cap);
  if (args.input_scale) check_input_scale(kInputScale, *args.input_scale, device);
}

void read_result(const MatmulArgs& args, int64_t n, int64_t k, Matrix& bias, Matrix& out) {
  const Device device = device_of(args);
  TensorView expected = values_of_a(args);
  if (expected.shape[expected.rank - 1] != k) {
    kA.refuse("shape [..., " + std::to_string(k) + "] to match w " + describe(std::array{n, k}),
              describe(shape_of(expected)));
  }
  if (args.bias) {
    check_floats(kBias, *args.bias, device);
    check_shape(kBias, shape_of(*args.bias), std::array{n});
    bias = as_matrix(kBias, *args.bias);
  }
  expected.shape[expected.rank - 1] = n;
  check_floats(kOut, args.out, device);
  check_shape(kOut, shape_of(args.out), shape_of(expected));
  out = as_matrix(kOut, args.out);
}

}  // namespace octad::ops::matmul_arguments
