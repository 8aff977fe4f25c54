#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <variant>

#include "octad/context.h"
#include "octad/packed_weights.h"
#include "octad/tensor_view.h"

namespace octad {

/// `out = a @ w.T + bias`, summed in float32 or int32 and rounded once.
struct MatmulArgs {
  /// `[..., K]` with evenly spaced rows: float32, float16, bfloat16, or codes of the type of `w` in any blocks.
  std::variant<TensorView, QuantizedView> a{};
  /// `[N, K]`. Weight-only packings, formats other than e4m3, e4m3fnuz and int8, and weights with a group index need
  /// floats in `a`. If such weights are not packed, each call packs them into the workspace.
  std::variant<QuantizedView, PackedWeights> w{};
  /// `[..., N]` with evenly spaced rows: float32, float16 or bfloat16. It may not overlap an input.
  TensorView out{};
  /// `[N]`: float32, float16 or bfloat16.
  std::optional<TensorView> bias{};
  /// Quantizes a float `a` to this format on the way, if the device has arithmetic for it. Weight-only products
  /// take only mxfp8, mxfp4 and nvfp4, for which none has.
  std::optional<Format> activations{};
  /// One float32, which makes that quantizer static. Its block must be `tensor`.
  std::optional<TensorView> input_scale{};
  /// Caps the largest magnitudes from which a dynamic one takes its scales.
  float amax_cap = std::numeric_limits<float>::infinity();
  /// For weights that have a group index and are not packed: as for `pack_weights`.
  GroupOrder group_order{};
  std::optional<TensorView> group_table{};
};

/// The workspace that `matmul` needs for these arguments and this mode.
size_t matmul_workspace_bytes(const MatmulArgs& args, const Context& context = {});

void matmul(const MatmulArgs& args, const Context& context = {});

/// Names the kernel that `matmul` would run, then after a colon its plan and the reason. Reads no tensor, so data
/// pointers may be null.
std::string explain_matmul(const MatmulArgs& args, const Context& context = {});

}  // namespace octad
