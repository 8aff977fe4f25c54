// Plain scalar loops: the definition of every result, and the `scalar` kernel family.
#pragma once

#include "formats/operands.h"

namespace octad::reference {

void quantize(const Matrix& x, const ScaledMatrix& out);
void dequantize(const ScaledMatrix& q, const Matrix& out);

/// Leaves a float `a` unquantized, as every CPU kernel does.
void matmul(const Product& product);

}  // namespace octad::reference
