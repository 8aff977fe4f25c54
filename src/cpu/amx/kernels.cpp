// Everything else that `Isa::kAmx` does, it does with the AVX-512 kernels.
#include "cpu/amx/tiles.h"
#include "cpu/avx512/vector.h"
#include "cpu/kernels/matrix.h"

namespace octad::cpu::amx {

constinit const Multipliers kMultipliers = kernels::make_matrix_multipliers<Tiles, avx512::Vector>();

}  // namespace octad::cpu::amx
