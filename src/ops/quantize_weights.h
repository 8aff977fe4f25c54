// The part of `quantize` that serves weights alone. It needs no workspace.
#pragma once

#include "octad/quantize.h"

namespace octad::ops {

bool needs_weight_quantizer(const Format& format, const QuantizeOptions& options);

/// Checks all but the memory.
void check_weight_quantization(const TensorView& x, const QuantizedView& out, const QuantizeOptions& options);

void quantize_weights(const TensorView& x, const QuantizedView& out, const QuantizeOptions& options,
                      const Context& context);

}  // namespace octad::ops
