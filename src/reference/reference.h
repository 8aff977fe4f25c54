// Plain scalar loops: the definition of every result, and the `scalar` kernel family.
#pragma once

#include "formats/operands.h"

namespace octad::reference {

void quantize(const Quantization& quantization);
/// Rows that have no scales become NaN.
void dequantize(const QuantizedStack& q, const Stack& out);
void convert(const Conversion& conversion);

/// `out` may be `source.x`.
void rms_norm(const Source& source, const Stack& out);
void rotary(const Rotation& rotation);

/// Leaves a float `a` unquantized.
void matmul(const Product& product);

}  // namespace octad::reference
