// Options that only give other libraries' results. The binding sets them, and the public headers leave them out.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "formats/block_scale.h"
#include "octad/context.h"
#include "octad/quantize.h"
#include "octad/tensor_view.h"

namespace octad::ops {

/// `QuantizeOptions`, and more. The members without a comment are described there.
struct QuantizeVariant {
  decltype(QuantizeOptions::producer) producer{};

  std::optional<TensorView> scale{};
  /// The least that each dynamic scale may be; as `scale`. It may be the very scales of `out`, for a running maximum.
  std::optional<TensorView> scale_floor{};
  /// In place of both, an `amax_cap` for each block that stays on its device; as `scale`.
  std::optional<TensorView> amax_caps{};

  /// The least that a block's largest magnitude counts for. With 0, a block of zeros has the scale 0.
  float amax_floor = kSmallestAmax;
  float amax_cap = INFINITY;

  /// Rounds integer codes toward zero.
  bool truncates = false;
  /// Leaves NaNs and infinities out of a block's largest magnitude. A NaN gets the code 0, and an infinity saturates.
  bool skips_non_finite = false;
  /// Makes a dynamic scale `amax * (1 / Q)`, as kernels built with fast math do. Its last bit may differ.
  bool uses_reciprocal = false;
  /// As in `QuantizeRule`. It takes no producer.
  bool multiplies = false;

  std::optional<TensorView> row_counts{};
  bool clips = false;

  // The rest are for weights. Of the options above, only `amax_floor` and `amax_cap` apply beside them.

  /// For integers: the scale is the larger of `|max / highest code|` and `|min / lowest code|`. Zero points are 0.
  bool fills_range = false;
  /// For integers: divides by the scale, and rounds each quotient and each block's range to the type of `x`.
  bool divides = false;
  /// For e2m1 without a global scale: a tie goes toward zero, and a zero gets the sign bit.
  bool rounds_ties_down = false;
};

size_t quantize_workspace_bytes(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options);
void quantize(const TensorView& x, const QuantizedView& out, const Context& context, const QuantizeVariant& options);

/// `shifts_after_scaling` is as in `QuantizedStack`.
void dequantize(const QuantizedView& q, const TensorView& out, const Context& context, bool shifts_after_scaling);

/// `rms_norm` with the options of `Normalization`. The weight and the bias are `[K]`, and the rest has the shape of
/// `x`.
struct NormVariant {
  TensorView x{};
  std::optional<TensorView> residual{};
  std::optional<TensorView> addend{};
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
  TensorView out{};
  std::optional<TensorView> sum{};
  float eps = 1e-6f;
  float weight_offset = 0;
  /// All by default.
  std::optional<int64_t> measured_cols{};
  bool centres = false;
  DType normed_dtype = DType::kFloat32;
};

void normalize(const NormVariant& args, const Context& context);

/// Beside `ExpertsArgs`.
struct ExpertsQuirks {
  /// As in `Routing`.
  float weight_factor = 1;
  /// As eager torch does on a GPU: the activation is rounded before it multiplies, and a scale is `amax * (1 / Q)`.
  bool rounds_as_torch = false;
};

}  // namespace octad::ops
