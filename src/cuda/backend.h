// What `ops` calls for work on GPU number `device`. Operands are not empty, but for K = 0 in a product.
#pragma once

#include <cstddef>
#include <string>

#include "formats/operands.h"
#include "octad/context.h"

namespace octad::cuda {

std::string build_description();
std::string kernel_family(int device);

void quantize(int device, const Matrix& x, const ScaledMatrix& out, const Context& context);
void dequantize(int device, const ScaledMatrix& q, const Matrix& out, const Context& context);

void pack_weights(int device, const ScaledMatrix& w, const ScaledMatrix& packed, const Context& context);
void unpack_weights(int device, const ScaledMatrix& packed, const ScaledMatrix& out, const Context& context);

size_t matmul_workspace_bytes(int device, const Product& product, const Context& context);
void matmul(int device, const Product& product, const Context& context);
std::string explain_matmul(int device, const Product& product, const Context& context);

}  // namespace octad::cuda
