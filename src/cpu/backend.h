// What `ops` calls for work on a CPU. Operands are not empty, but for K = 0 in a product.
#pragma once

#include <cstddef>
#include <string>

#include "cpu/isa.h"
#include "formats/operands.h"
#include "octad/context.h"

namespace octad::cpu {

// These serve every instruction set, `kScalar` too. They copy the scales as well as the codes.
void pack_weights(const ScaledMatrix& w, const ScaledMatrix& packed);
void unpack_weights(const ScaledMatrix& packed, const ScaledMatrix& out);

// These need a vector instruction set.
void quantize(Isa isa, const Matrix& x, const ScaledMatrix& out);
void dequantize(Isa isa, const ScaledMatrix& q, const Matrix& out);
size_t matmul_workspace_bytes(Isa isa, const Product& product, const Context& context);
void matmul(Isa isa, const Product& product, const Context& context);
std::string explain_matmul(Isa isa, const Product& product, const Context& context);

}  // namespace octad::cpu
