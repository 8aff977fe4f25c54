#include "octad/matmul.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "ops/quantized.h"
#include "ops/stacks.h"
#include "ops/weight_only.h"
#include "ops/workspace.h"
#include "reference/reference.h"

namespace octad {
namespace {

using namespace ops;

constexpr Argument kA{"matmul", "a"};
constexpr Argument kW{"matmul", "w"};
constexpr Argument kBias{"matmul", "bias"};
constexpr Argument kOut{"matmul", "out"};
constexpr Argument kActivations{"matmul", "activations"};
constexpr Argument kInputScale{"matmul", "input_scale"};
constexpr Argument kGroupTable{"matmul", "group_table"};

constexpr const char* kScalarReason = "scalar reference: no vector instruction set is selected";

Device device_of(const MatmulArgs& args) {
  const auto* packed = std::get_if<PackedWeights>(&args.w);
  return packed != nullptr ? packed->device : std::get<QuantizedView>(args.w).codes.device;
}

const TensorView& values_of_a(const MatmulArgs& args) {
  const auto* quantized = std::get_if<QuantizedView>(&args.a);
  return quantized != nullptr ? quantized->codes : std::get<TensorView>(args.a);
}

const Format& format_of_w(const MatmulArgs& args) {
  return std::visit([](const auto& w) -> const Format& { return w.format; }, args.w);
}

void check_activation_options(const MatmulArgs& args, Device device) {
  if (args.activations && std::holds_alternative<QuantizedView>(args.a)) {
    kActivations.refuse("none, since a is quantized already", args.activations->str());
  }
  check_activations(kA.operation, format_of_w(args), args.activations, args.input_scale.has_value(), args.amax_cap);
  if (!args.input_scale) return;
  check_dtype(kInputScale, args.input_scale->dtype, {DType::kFloat32});
  check_view(kInputScale, *args.input_scale, device);
  if (count_elements(shape_of(*args.input_scale)) != 1) {
    kInputScale.refuse("one element", "shape " + describe(shape_of(*args.input_scale)));
  }
}

ActivationFormat activation_format(const Format& format, const MatmulArgs& args) {
  return {{.code_dtype = code_dtype(format),
           .scale_dtype = format.scale == ScaleType::kE8M0 ? DType::kUInt8 : DType::kFloat32,
           .amax_cap = args.amax_cap},
          block_extent(format.block_rows),
          block_extent(format.block_cols),
          args.input_scale.has_value(),
          args.input_scale ? static_cast<const float*>(args.input_scale->data) : nullptr};
}

// Checks that `a`, the bias and the output suit weights `[n, k]`.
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

// The matrices of a batch as one. Its scales stay a stack if they are not evenly spaced.
struct Joined {
  ScaledMatrix matrix;
  QuantizedStack stack;
};

Joined joined(const Argument& argument, const QuantizedView& view) {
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
  return {{codes, scales, static_cast<int>(block_rows), block_extent(uncut.block_cols)}, stack};
}

// A checked product, and the steps that bring its operands to the form that the back ends take: float32 scales in one
// strided matrix, and on a CPU int8 activations. Their results lie at the start of the workspace.
class Call {
 public:
  explicit Call(const MatmulArgs& args) : device_(device_of(args)) {
    read_weights(args);
    read_activations(args);
    if (args.group_table || args.group_order.groups != 0) kGroupTable.refuse("none for these weights", "one");
    read_result(args, product_.w.values.rows, product_.k(), product_.bias, product_.out);
  }

  [[nodiscard]] bool is_empty() const { return product_.m() == 0 || product_.n() == 0; }

  [[nodiscard]] size_t workspace_bytes(const Context& context) const {
    if (is_empty()) return 0;
    Context rest = context;
    rest.workspace = nullptr;
    const Product product = prepare(rest, false);
    return reinterpret_cast<uintptr_t>(rest.workspace) +
           dispatch(
               device_, [&](int gpu) { return cuda::matmul_workspace_bytes(gpu, product, context); },
               [&](cpu::Isa isa) { return cpu::matmul_workspace_bytes(isa, product, context); },
               [] { return size_t{0}; });
  }

  void run(const Context& context, const WorkspaceSource& source) const {
    Context rest = with_workspace(context, workspace_bytes(context), source);
    const Product product = prepare(rest, true);
    dispatch(
        device_, [&](int gpu) { cuda::matmul(gpu, product, rest); },
        [&](cpu::Isa isa) { cpu::matmul(isa, product, rest); }, [&] { reference::matmul(product); });
  }

  [[nodiscard]] std::string explain(const Context& context) const {
    Context rest = context;
    rest.workspace = nullptr;
    const Product product = prepare(rest, false);
    return dispatch(
               device_, [&](int gpu) { return cuda::explain_matmul(gpu, product, context); },
               [&](cpu::Isa isa) { return cpu::explain_matmul(isa, product, context); },
               [] { return std::string(kScalarReason); }) +
           (quantizes_first() ? "; activations quantized first" : "");
  }

 private:
  void read_weights(const MatmulArgs& args) {
    if (const auto* packed = std::get_if<PackedWeights>(&args.w)) {
      check_packed(kW, *packed, device_);
      product_.w = as_matrix(*packed);
      return;
    }
    const auto& w = std::get<QuantizedView>(args.w);
    check_quantized(kW, w, device_);
    if (w.codes.rank != 2) kW.refuse("shape [N, K]", describe(shape_of(w.codes)));
    read_quantized(joined(kW, w), product_.w, stored_w_);
  }

  void read_activations(const MatmulArgs& args) {
    if (const auto* floats = std::get_if<TensorView>(&args.a)) {
      check_floats(kA, *floats, device_);
      product_.a.values = as_matrix(kA, *floats);
    } else {
      const auto& a = std::get<QuantizedView>(args.a);
      check_quantized(kA, a, device_);
      if (a.group_index) kA.group_index().refuse("none", "a tensor");
      check_same_element(kA, a.format, format_of_w(args));
      read_quantized(joined(kA, a), product_.a, stored_a_);
    }
    check_activation_options(args, device_);
    product_.quantize_a = args.activations.has_value();
    if (args.activations) product_.activations = activation_format(*args.activations, args);
  }

  static void read_quantized(const Joined& from, ScaledMatrix& matrix, std::optional<QuantizedStack>& stored) {
    matrix = from.matrix;
    const ScaleGrid& scales = from.stack.scales;
    if (scales.layout != ScaleLayout::kStrided || scales.dtype != DType::kFloat32 || from.stack.codes.batches > 1 ||
        from.stack.origin_row != 0 || from.stack.origin_col != 0) {
      stored = from.stack;
    }
  }

  [[nodiscard]] bool quantizes_first() const {
    return device_.kind == DeviceKind::kCpu && product_.quantize_a && product_.w.values.dtype == DType::kInt8 &&
           product_.k() > 0;
  }

  // A contiguous matrix from the start of the workspace, which moves on. A null workspace so counts the bytes.
  static Matrix take(Context& rest, DType dtype, int64_t rows, int64_t cols) {
    const Matrix matrix{rest.workspace, dtype, rows, cols, cols};
    const int64_t bytes = round_up(rows * cols * size_bytes(dtype), kWorkspaceAlignmentBytes);
    rest.workspace = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(rest.workspace) + bytes);
    return matrix;
  }

  void widen_scales(const QuantizedStack& stored, ScaledMatrix& matrix, Context& rest, bool runs) const {
    matrix.scales = take(rest, DType::kFloat32, matrix.scales.rows, matrix.scales.cols);
    if (!runs || matrix.scales.cols == 0) return;
    QuantizedStack to{stored.codes, ScaleGrid::of(matrix.scales), matrix.block_rows, matrix.block_cols};
    to.scales.rows /= stored.codes.batches;
    to.scales.batch_stride = to.scales.rows * to.scales.cols;
    ops::run(device_, Conversion{stored, to}, rest);
  }

  Product prepare(Context& rest, bool runs) const {
    Product product = product_;
    if (stored_a_) widen_scales(*stored_a_, product.a, rest, runs);
    if (stored_w_) widen_scales(*stored_w_, product.w, rest, runs);
    if (!quantizes_first()) return product;
    const ActivationFormat& format = product.activations;
    product.a = {
        take(rest, DType::kInt8, product.m(), product.k()),
        take(rest, DType::kFloat32, ceil_div(product.m(), format.block_rows), ceil_div(product.k(), format.block_cols)),
        format.block_rows, format.block_cols};
    product.quantize_a = false;
    const Quantization quantization = format.of(product_.a.values, product.a);
    if (runs) ops::run(device_, quantization, rest);
    take(rest, DType::kUInt8, 1, static_cast<int64_t>(ops::workspace_bytes(device_, quantization)));
    return product;
  }

  Device device_;
  Product product_;
  // Operands whose scales are in another form.
  std::optional<QuantizedStack> stored_a_;
  std::optional<QuantizedStack> stored_w_;
};

// A checked weight-only product. Weights that are not packed yet are packed into the start of the workspace.
class WeightOnlyCall {
 public:
  explicit WeightOnlyCall(const MatmulArgs& args)
      : args_(args), plain_(std::get_if<QuantizedView>(&args.w)), w_(read_weights()) {
    const auto* floats = std::get_if<TensorView>(&args.a);
    if (floats == nullptr) {
      kA.refuse("floats for a weight-only product of " + w_.format.str(), std::get<QuantizedView>(args.a).format.str());
    }
    check_floats(kA, *floats, w_.device);
    a_ = as_matrix(kA, *floats);
    check_activation_options(args, w_.device);
    if (args.activations && has_arithmetic(*args.activations)) {
      kActivations.refuse("none for a weight-only product", args.activations->str());
    }
    read_result(args, w_.rows, w_.cols, bias_, out_);
  }

  [[nodiscard]] bool is_empty() const { return out_.rows == 0 || out_.cols == 0; }

  [[nodiscard]] size_t workspace_bytes(const Context& context) const {
    if (is_empty()) return 0;
    if (w_.cols == 0) return bias_alone().workspace_bytes(context);
    const WeightOnlyProduct product = product_of(WeightOnlyBuffer(w_));
    return packing_bytes() + dispatch(
                                 w_.device,
                                 [&](int gpu) { return cuda::matmul_workspace_bytes(gpu, product, context); },
                                 [&](cpu::Isa isa) { return cpu::matmul_workspace_bytes(isa, product, context); },
                                 [] { return size_t{0}; });
  }

  void run(const Context& context, const WorkspaceSource& source) const {
    if (w_.cols == 0) return bias_alone().run(context, source);
    Context rest = with_workspace(context, workspace_bytes(context), source);
    PackedWeights packed = w_;
    if (plain_ != nullptr) packed.data = rest.workspace;
    const WeightOnlyBuffer buffer(packed);
    if (plain_ != nullptr) {
      buffer.pack(*plain_, args_.group_table, context);
      rest.workspace = static_cast<char*>(rest.workspace) + packing_bytes();
      rest.workspace_bytes -= packing_bytes();
    }
    const WeightOnlyProduct product = product_of(buffer);
    dispatch(
        w_.device, [&](int gpu) { cuda::matmul(gpu, product, rest); },
        [&](cpu::Isa isa) { cpu::matmul(isa, product, rest); }, [&] { reference::matmul(product); });
  }

  [[nodiscard]] std::string explain(const Context& context) const {
    if (w_.cols == 0) return bias_alone().explain(context);
    const WeightOnlyProduct product = product_of(WeightOnlyBuffer(w_));
    return dispatch(
               w_.device, [&](int gpu) { return cuda::explain_matmul(gpu, product, context); },
               [&](cpu::Isa isa) { return cpu::explain_matmul(isa, product, context); },
               [] { return std::string(kScalarReason); }) +
           (plain_ != nullptr ? "; weights packed first" : "");
  }

 private:
  [[nodiscard]] PackedWeights read_weights() const {
    if (plain_ == nullptr) {
      const auto& packed = std::get<PackedWeights>(args_.w);
      check_packed(kW, packed, packed.device);
      if (args_.group_table || args_.group_order.groups != 0) kGroupTable.refuse("none for packed weights", "one");
      return packed;
    }
    check_quantized(kW, *plain_, plain_->codes.device);
    if (plain_->codes.rank != 2) kW.refuse("shape [N, K]", describe(shape_of(plain_->codes)));
    const PackedWeights packed = weight_only_packing(*plain_, args_.group_order);
    if (plain_->group_index && !args_.group_table) kGroupTable.refuse("a tensor, for a group index", "none");
    check_packed(kW, packed, packed.device);
    check_packable(kW, *plain_, packed);
    check_group_table(kGroupTable, args_.group_table, packed);
    return packed;
  }

  [[nodiscard]] size_t packing_bytes() const {
    return plain_ == nullptr ? 0 : round_up(WeightOnlyBuffer(w_).bytes(), kWorkspaceAlignmentBytes);
  }

  [[nodiscard]] WeightOnlyProduct product_of(const WeightOnlyBuffer& buffer) const {
    return {a_, buffer.grouped(), buffer.order(), bias_, out_};
  }

  // With K = 0 the format does not matter, and the 8-bit kernels write the bias.
  [[nodiscard]] Call bias_alone() const {
    const PackedWeights none{nullptr, w_.device, w_.rows, 0, {Element::kE4M3, kBlockSize, kBlockSize}};
    return Call({.a = args_.a, .w = none, .out = args_.out, .bias = args_.bias});
  }

  const MatmulArgs& args_;
  const QuantizedView* plain_;
  PackedWeights w_;
  Matrix a_;
  Matrix bias_;
  Matrix out_;
};

// Hands the checked call to `use`.
template <class Use>
auto with_call(const MatmulArgs& args, const Use& use) {
  const auto* plain = std::get_if<QuantizedView>(&args.w);
  const bool is_weight_only = plain == nullptr ? std::get<PackedWeights>(args.w).is_weight_only
                                               : !has_8_bit_kernels(plain->format) || plain->group_index;
  return is_weight_only ? use(WeightOnlyCall(args)) : use(Call(args));
}

template <class Input>
void check_input(const TensorView& out, const Argument& argument, const Input& input) {
  check_has_data(argument, input);
  check_apart(kOut, out, argument, input);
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
  if (args.input_scale) check_input(args.out, kInputScale, *args.input_scale);
  if (args.group_table) check_input(args.out, kGroupTable, *args.group_table);
}

}  // namespace

size_t matmul_workspace_bytes(const MatmulArgs& args, const Context& context) {
  return with_room_to_align(with_call(args, [&](const auto& call) { return call.workspace_bytes(context); }));
}

void ops::matmul(const MatmulArgs& args, const Context& context, const WorkspaceSource& source) {
  with_call(args, [&](const auto& call) {
    check_memory(args);
    if (!call.is_empty()) call.run(context, source);
  });
}

void matmul(const MatmulArgs& args, const Context& context) {
  ops::matmul(args, context, [&](size_t bytes) { return provided_workspace(kOut.operation, context, bytes); });
}

std::string explain_matmul(const MatmulArgs& args, const Context& context) {
  return with_call(args, [&](const auto& call) {
    return call.is_empty() ? std::string("none: the result is empty") : call.explain(context);
  });
}

}  // namespace octad
