// The operators `torch.ops.octad.*`. Each allocates its own results and workspace, so that a layer costs one dispatch.
// python/octad/_ops.py has their fake implementations.
#include <torch/csrc/stable/library.h>

#include <array>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "format_handle.h"
#include "octad/octad.h"
#include "stream.h"
#include "tensors.h"

namespace octad::binding {
namespace {

using OptionalTensor = std::optional<Tensor>;

Context context_on(Device device) { return {.stream = current_stream(device)}; }

PackedWeights packed_view(const Argument& argument, const Tensor& buffer, int64_t rows, int64_t cols, int64_t format) {
  const PackedWeights weights{buffer.data_ptr(), device_of(argument, buffer), rows, cols, format_of(format)};
  const auto bytes = static_cast<int64_t>(packed_bytes(weights));
  if (buffer.scalar_type() != ScalarType::Byte || !buffer.is_contiguous() || buffer.numel() != bytes) {
    argument.refuse("a contiguous uint8 buffer of " + std::to_string(bytes) + " bytes",
                    ops::describe(shape_of(buffer)) + " of " + torch::headeronly::toString(buffer.scalar_type()));
  }
  return weights;
}

struct QuantizedOperand {
  Operand codes;
  Operand scales;
  Format format;

  [[nodiscard]] QuantizedView view() const { return {codes.view, scales.view, format}; }
};

QuantizedOperand readable_quantized(const Argument& argument, const Tensor& codes, const Tensor& scales,
                                    int64_t format) {
  return {readable(argument.codes(), codes), readable(argument.scales(), scales), format_of(format)};
}

QuantizedOperand allocate_quantized(Shape shape, const Format& format, Device device) {
  std::vector<int64_t> blocks(shape.begin(), shape.end());
  blocks.back() = format.col_blocks(blocks.back());
  if (blocks.size() > 1) blocks.rbegin()[1] = format.row_blocks(blocks.rbegin()[1]);
  return {allocate(shape, DType::kE4M3, device), allocate(blocks, DType::kFloat32, device), format};
}

Operand allocate_product(const Tensor& a, int64_t n, DType dtype, Device device) {
  const Shape a_shape = shape_of(a);
  std::vector<int64_t> shape(a_shape.begin(), a_shape.end());
  shape.back() = n;
  return allocate(shape, dtype, device);
}

void run_product(MatmulArgs& args, const OptionalTensor& bias, Device device, bool batch_invariant) {
  std::optional<Operand> addend;
  if (bias) {
    addend = readable({"matmul", "bias"}, *bias);
    args.bias = addend->view;
  }
  Context context = context_on(device);
  context.batch_invariant = batch_invariant;
  context.workspace_bytes = matmul_workspace_bytes(args, context);
  // Freed on return: torch's allocator hands the memory only to later work on the same stream.
  std::optional<Operand> workspace;
  if (context.workspace_bytes != 0) {
    workspace = allocate(std::array{static_cast<int64_t>(context.workspace_bytes)}, DType::kE4M3, device);
    context.workspace = workspace->view.data;
  }
  octad::matmul(args, context);
}

std::tuple<Tensor, Tensor> quantize(const Tensor& x, int64_t format) {
  const Operand floats = readable({"quantize", "x"}, x);
  const QuantizedOperand q = allocate_quantized(shape_of(x), format_of(format), floats.view.device);
  octad::quantize(floats.view, q.view(), context_on(floats.view.device));
  return {q.codes.tensor, q.scales.tensor};
}

Tensor dequantize(const Tensor& codes, const Tensor& scales, int64_t format, ScalarType dtype) {
  const QuantizedOperand q = readable_quantized({"dequantize", "q"}, codes, scales, format);
  const Operand out = allocate(shape_of(codes), dtype_of({"dequantize", "dtype"}, dtype), q.codes.view.device);
  octad::dequantize(q.view(), out.view, context_on(out.view.device));
  return out.tensor;
}

void matmul_out(const Tensor& a, const OptionalTensor& a_scales, int64_t a_format, const Tensor& w,
                const Tensor& w_scales, int64_t w_format, const OptionalTensor& bias, bool batch_invariant,
                const Tensor& out) {
  constexpr Argument kA{"matmul", "a"};
  const QuantizedOperand weights = readable_quantized({"matmul", "w"}, w, w_scales, w_format);
  const Operand values = readable(kA, a);
  MatmulArgs args{.a = values.view, .w = weights.view(), .out = view_of({"matmul", "out"}, out)};
  std::optional<Operand> scales;
  if (a_scales) {
    scales = readable(kA.scales(), *a_scales);
    args.a = QuantizedView{values.view, scales->view, format_of(a_format)};
  }
  run_product(args, bias, weights.codes.view.device, batch_invariant);
}

Tensor matmul(const Tensor& a, const OptionalTensor& a_scales, int64_t a_format, const Tensor& w,
              const Tensor& w_scales, int64_t w_format, const OptionalTensor& bias, bool batch_invariant,
              ScalarType out_dtype) {
  constexpr Argument kW{"matmul", "w"};
  if (a.dim() == 0) Argument{"matmul", "a"}.refuse("at least 1 dimension", "shape []");
  if (w.dim() != 2) kW.refuse("shape [N, K]", ops::describe(shape_of(w)));
  const Operand out = allocate_product(a, w.size(0), dtype_of({"matmul", "out_dtype"}, out_dtype), device_of(kW, w));
  matmul_out(a, a_scales, a_format, w, w_scales, w_format, bias, batch_invariant, out.tensor);
  return out.tensor;
}

Tensor linear(const Tensor& x, const Tensor& packed, const OptionalTensor& bias, int64_t rows, int64_t cols,
              int64_t format, int64_t activations, bool batch_invariant) {
  constexpr Argument kX{"Linear", "x"};
  const PackedWeights weights = packed_view({"Linear", "weight"}, packed, rows, cols, format);
  const Operand floats = readable(kX, x);
  // The core refuses these too, but under the names of `matmul`.
  ops::check_device(kX, floats.view.device, weights.device);
  if (shape_of(x).back() != cols) kX.refuse("shape [..., " + std::to_string(cols) + "]", ops::describe(shape_of(x)));

  const Operand out = allocate_product(x, rows, floats.view.dtype, weights.device);
  MatmulArgs args{.a = floats.view, .w = weights, .out = out.view, .activations = optional_format_of(activations)};
  run_product(args, bias, weights.device, batch_invariant);
  return out.tensor;
}

void pack(const Tensor& codes, const Tensor& scales, int64_t format, int64_t rows, int64_t cols, const Tensor& packed) {
  const PackedWeights out = packed_view({"pack", "packed"}, packed, rows, cols, format);
  pack_weights(readable_quantized({"pack", "w"}, codes, scales, format).view(), out, context_on(out.device));
}

std::tuple<Tensor, Tensor> unpack(const Tensor& packed, int64_t format, int64_t rows, int64_t cols) {
  const PackedWeights weights = packed_view({"unpack", "packed"}, packed, rows, cols, format);
  const QuantizedOperand q = allocate_quantized(std::array{rows, cols}, weights.format, weights.device);
  unpack_weights(weights, q.view(), context_on(weights.device));
  return {q.codes.tensor, q.scales.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY(octad, library) {
  const std::string product =
      "Tensor a, Tensor? a_scales, int a_format, Tensor w, Tensor w_scales, int w_format, Tensor? bias, "
      "bool batch_invariant";
  library.def("quantize(Tensor x, int format) -> (Tensor, Tensor)");
  library.def("dequantize(Tensor codes, Tensor scales, int format, ScalarType dtype) -> Tensor");
  library.def(("matmul(" + product + ", ScalarType out_dtype) -> Tensor").c_str());
  library.def(("matmul_out(" + product + ", Tensor(a!) out) -> ()").c_str());
  library.def(
      "linear(Tensor x, Tensor packed, Tensor? bias, int rows, int cols, int format, int activations, "
      "bool batch_invariant) -> Tensor");
  library.def("pack(Tensor codes, Tensor scales, int format, int rows, int cols, Tensor(a!) packed) -> ()");
  library.def("unpack(Tensor packed, int format, int rows, int cols) -> (Tensor, Tensor)");
}

// One kernel for all devices: the core picks the back end, and refuses a mixture.
STABLE_TORCH_LIBRARY_IMPL(octad, CompositeExplicitAutograd, library) {
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("dequantize", TORCH_BOX(&dequantize));
  library.impl("matmul", TORCH_BOX(&matmul));
  library.impl("matmul_out", TORCH_BOX(&matmul_out));
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("unpack", TORCH_BOX(&unpack));
}

}  // namespace octad::binding
