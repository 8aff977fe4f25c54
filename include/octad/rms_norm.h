#pragma once

#include <optional>

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

/// `t * rsqrt(mean(t * t) + eps) * weight` along the last dimension, in float32, where `t` is the input.
struct RmsNorm {
  /// `[K]`: float32, float16 or bfloat16.
  TensorView weight{};
  float eps = 1e-6f;
  /// Of the input's shape and type. `t` is then the unrounded sum of the two, and is also written here.
  std::optional<TensorView> residual{};
};

/// `out` has the shape and type of `x`, and may be `x` itself.
void rms_norm(const TensorView& x, const RmsNorm& norm, const TensorView& out, const Context& context = {});

}  // namespace octad
