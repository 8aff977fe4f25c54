#pragma once

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

/// Writes the codes and scales of `x` (float32, float16 or bfloat16) to `out`, in `e4m3:1x128` or `e4m3:128x128`.
///
/// In IEEE float32, a block's scale is `s = max(amax, 1e-10) / 448` and a code is `x * (1 / s)` rounded to nearest
/// even, saturating. A NaN or infinity makes its block's scale and codes NaN. Every device gives the same bits.
void quantize(const TensorView& x, const QuantizedView& out, const Context& context = {});

/// Writes each code times its scale to `out` (float32, float16 or bfloat16): a float32 product, then rounded.
void dequantize(const QuantizedView& q, const TensorView& out, const Context& context = {});

}  // namespace octad
