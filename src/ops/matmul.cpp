#include "octad/matmul.h"

#include <array>
#include <memory>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"
#include "reference/reference.h"

namespace octad {
namespace {

using namespace ops;

constexpr Argument kA{"matmul", "a"};
constexpr Argument kW{"matmul", "w"};
constexpr Argument kBias{"matmul", "bias"};
constexpr Argument kOut{"matmul", "out"};
constexpr Argument kActivations{"matmul", "activations"};
constexpr Argument kWorkspace{"matmul", "workspace"};

Device device_of(const MatmulArgs& args) {
  const auto* packed = std::get_if<PackedWeights>(&args.w);
  return packed != nullptr ? packed->device : std::get<QuantizedView>(args.w).codes.device;
}

const TensorView& values_of_a(const MatmulArgs& args) {
  const auto* quantized = std::get_if<QuantizedView>(&args.a);
  return quantized != nullptr ? quantized->codes : std::get<TensorView>(args.a);
}

ScaledMatrix checked_weights(const MatmulArgs& args, Device device) {
  if (const auto* packed = std::get_if<PackedWeights>(&args.w)) {
    check_packed(kW, *packed, device);
    return as_matrix(*packed);
  }
  const auto& w = std::get<QuantizedView>(args.w);
  check_quantized(kW, w, device);
  if (w.codes.rank != 2) kW.refuse("shape [N, K]", describe(shape_of(w.codes)));
  return as_matrix(kW, w);
}

ScaledMatrix checked_activations(const MatmulArgs& args, Device device) {
  if (const auto* floats = std::get_if<TensorView>(&args.a)) {
    check_floats(kA, *floats, device);
    if (args.activations && *args.activations != Format{Element::kE4M3, 1, kBlockSize}) {
      kActivations.refuse("format e4m3:1x128, or none", args.activations->str());
    }
    return {as_matrix(kA, *floats), {}};
  }
  const auto& a = std::get<QuantizedView>(args.a);
  check_quantized(kA, a, device);
  if (args.activations) kActivations.refuse("none, since a is quantized already", args.activations->str());
  const ScaledMatrix matrix = as_matrix(kA, a);
  if (matrix.scales.rows != a.format.row_blocks(matrix.values.rows)) {
    kA.refuse("whole blocks of rows in each matrix of a batch", a.format.str() + " of " + describe(shape_of(a.codes)));
  }
  return matrix;
}

Product checked_product(const MatmulArgs& args) {
  const Device device = device_of(args);
  Product product;
  product.w = checked_weights(args, device);
  product.a = checked_activations(args, device);
  product.quantize_a = args.activations.has_value();
  const int64_t n = product.w.values.rows;

  TensorView expected = values_of_a(args);
  if (product.a.values.cols != product.k()) {
    kA.refuse("shape [..., " + std::to_string(product.k()) + "] to match w " + describe(std::array{n, product.k()}),
              describe(shape_of(expected)));
  }
  if (args.bias) {
    check_floats(kBias, *args.bias, device);
    check_shape(kBias, shape_of(*args.bias), std::array{n});
    product.bias = as_matrix(kBias, *args.bias);
  }
  expected.shape[expected.rank - 1] = n;
  check_floats(kOut, args.out, device);
  check_shape(kOut, shape_of(args.out), shape_of(expected));
  product.out = as_matrix(kOut, args.out);
  return product;
}

void check_input(const TensorView& out, const Argument& argument, const TensorView& input) {
  check_has_data(argument, input);
  check_apart(kOut, out, argument, input);
}

void check_input(const TensorView& out, const Argument& argument, const QuantizedView& input) {
  check_input(out, argument.codes(), input.codes);
  check_input(out, argument.scales(), input.scales);
}

void check_input(const TensorView& out, const Argument& argument, const PackedWeights& input) {
  check_input(out, argument, as_bytes(input));
}

void check_memory(const MatmulArgs& args) {
  check_has_data(kOut, args.out);
  check_writable(kOut, args.out);
  std::visit([&](const auto& a) { check_input(args.out, kA, a); }, args.a);
  std::visit([&](const auto& w) { check_input(args.out, kW, w); }, args.w);
  if (args.bias) check_input(args.out, kBias, *args.bias);
}

bool is_empty(const Product& product) { return product.m() == 0 || product.n() == 0; }

size_t aligned_workspace_bytes(Device device, const Product& product, const Context& context) {
  if (is_empty(product)) return 0;
  if (device.kind == DeviceKind::kCuda) return cuda::matmul_workspace_bytes(device.index, product, context);
  const cpu::Isa isa = cpu::selected_isa();
  return isa == cpu::Isa::kScalar ? 0 : cpu::matmul_workspace_bytes(isa, product, context);
}

size_t with_room_to_align(size_t bytes) { return bytes == 0 ? 0 : bytes + kWorkspaceAlignmentBytes - 1; }

Context with_aligned_workspace(Context context, size_t bytes) {
  if (bytes == 0) return context;
  const size_t available = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (available < with_room_to_align(bytes)) {
    kWorkspace.refuse(std::to_string(with_room_to_align(bytes)) + " bytes", std::to_string(available));
  }
  std::align(kWorkspaceAlignmentBytes, bytes, context.workspace, context.workspace_bytes);
  return context;
}

}  // namespace

size_t matmul_workspace_bytes(const MatmulArgs& args, const Context& context) {
  return with_room_to_align(aligned_workspace_bytes(device_of(args), checked_product(args), context));
}

void matmul(const MatmulArgs& args, const Context& context) {
  const Product product = checked_product(args);
  check_memory(args);
  if (is_empty(product)) return;
  const Device device = device_of(args);
  const Context aligned = with_aligned_workspace(context, aligned_workspace_bytes(device, product, context));
  if (device.kind == DeviceKind::kCuda) return cuda::matmul(device.index, product, aligned);
  const cpu::Isa isa = cpu::selected_isa();
  return isa == cpu::Isa::kScalar ? reference::matmul(product) : cpu::matmul(isa, product, aligned);
}

std::string explain_matmul(const MatmulArgs& args, const Context& context) {
  const Product product = checked_product(args);
  if (is_empty(product)) return "none: the result is empty";
  const Device device = device_of(args);
  if (device.kind == DeviceKind::kCuda) return cuda::explain_matmul(device.index, product, context);
  const cpu::Isa isa = cpu::selected_isa();
  if (isa == cpu::Isa::kScalar) return "scalar reference: no vector instruction set is selected";
  return cpu::explain_matmul(isa, product, context);
}

}  // namespace octad
