// Linked ahead of the library, this takes the place of its amx/kernels.cpp.
#include "cpu/avx512_model/intrinsics.h"
// After the model, whose macros they need.
#include "cpu/avx512/vector.h"
#include "cpu/avx512_model/tiles.h"
#include "cpu/kernels/matrix.h"

namespace octad::cpu::amx {

constinit const Multipliers kMultipliers = kernels::make_matrix_multipliers<test::TileModel, avx512::Vector>();

}  // namespace octad::cpu::amx
