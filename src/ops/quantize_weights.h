// The part of `quantize` that serves weights alone. It needs no workspace.
#pragma once

#include <string_view>

#include "ops/quirks.h"

namespace octad::ops {

/// Both quantizers take `amax_floor` and `amax_cap`.
void check_amax_range(std::string_view operation, const QuantizeVariant& options);

bool needs_weight_quantizer(const Format& format, const QuantizeVariant& options);

/// Checks all but the memory.
void check_weight_quantization(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options);

void quantize_weights(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options,
                      const Context& context);

}  // namespace octad::ops
