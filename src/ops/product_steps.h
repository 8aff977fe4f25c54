// The steps that bring the operands of any product to the form that the back ends take, and the call of those.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "formats/arena.h"
#include "ops/dispatch.h"
#include "ops/quantized.h"
#include "ops/workspace.h"
#include "reference/reference.h"

namespace octad::ops {

constexpr const char* kScalarReason = "scalar reference: no vector instruction set is selected";

/// Hands out the start of a workspace to the steps before a product. Without a workspace, steps only count bytes.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(const Context& context) : context_(context), arena_(context.workspace), runs_(true) {}

  [[nodiscard]] bool runs() const { return runs_; }
  [[nodiscard]] size_t taken_bytes() const { return arena_.used_bytes(); }
  /// With the workspace that is left.
  [[nodiscard]] Context rest() const;

  void* take(int64_t bytes) { return arena_.take(bytes); }
  /// A contiguous matrix.
  Matrix take(DType dtype, int64_t rows, int64_t cols) { return arena_.take(dtype, rows, cols); }

 private:
  Context context_{};
  Arena arena_;
  bool runs_ = false;
};

/// Floats, or codes whose scales may not yet be float32 in one strided matrix.
struct ScaledOperand {
  ScaledMatrix matrix{};
  /// Present if the scales are in another form.
  std::optional<QuantizedStack> stored{};

  /// The matrices of a checked view as one.
  static ScaledOperand joined(const Argument& argument, const QuantizedView& view);

  [[nodiscard]] ScaledMatrix prepare(Device device, Scratch& scratch) const;
};

/// Whether they are strided float32, in blocks that no origin cuts.
bool has_plain_scales(const QuantizedStack& stack);

/// With K = 0 the format does not matter, and the 8-bit kernels write the bias or zeros.
ScaledMatrix weights_without_columns(Device device, int64_t rows);

void check_input_scale(const Argument& argument, const TensorView& input_scale, Device device);
ActivationFormat activation_format(const Format& format, const std::optional<TensorView>& input_scale, float amax_cap);

template <class AnyProduct>
size_t product_workspace_bytes(Device device, const AnyProduct& product, const Context& context) {
  return dispatch(
      device, [&](int gpu) { return cuda::matmul_workspace_bytes(gpu, product, context); },
      [&](cpu::Isa isa) { return cpu::matmul_workspace_bytes(isa, product, context); }, [] { return size_t{0}; });
}

template <class AnyProduct>
void run_product(Device device, const AnyProduct& product, const Context& context) {
  dispatch(
      device, [&](int gpu) { cuda::matmul(gpu, product, context); },
      [&](cpu::Isa isa) { cpu::matmul(isa, product, context); }, [&] { reference::matmul(product); });
}

/// Runs the dense product that `prepare(scratch)` gives. A GPU's route both sizes the workspace and runs it.
template <class Prepare>
void prepare_and_run(Device device, const Prepare& prepare, const Context& context, const WorkspaceSource& source) {
  Scratch counter;
  const auto counted = prepare(counter);
  const bool on_gpu = device.kind == DeviceKind::kCuda;
  const cuda::Route route = on_gpu ? cuda::route_of(device.index, counted, context) : cuda::Route{};
  const size_t own_bytes = on_gpu ? route.workspace_bytes : product_workspace_bytes(device, counted, context);
  Scratch scratch(with_workspace(context, counter.taken_bytes() + own_bytes, source));
  const auto product = counter.taken_bytes() == 0 ? counted : prepare(scratch);
  if (on_gpu) return cuda::matmul(device.index, product, route, scratch.rest());
  run_product(device, product, scratch.rest());
}

template <class AnyProduct>
std::string explain_product(Device device, const AnyProduct& product, const Context& context) {
  return dispatch(
      device, [&](int gpu) { return cuda::explain_matmul(gpu, product, context); },
      [&](cpu::Isa isa) { return cpu::explain_matmul(isa, product, context); },
      [] { return std::string(kScalarReason); });
}

/// Refuses an input that has no data, or that overlaps `out`.
template <class Input>
void check_input(const Argument& out_argument, const TensorView& out, const Argument& argument, const Input& input) {
  check_has_data(argument, input);
  check_apart(out_argument, out, argument, input);
}

inline void check_input(const Argument& out_argument, const TensorView& out, const Argument& argument,
                        const PackedWeights& input) {
  check_input(out_argument, out, argument, as_bytes(input));
}

}  // namespace octad::ops
