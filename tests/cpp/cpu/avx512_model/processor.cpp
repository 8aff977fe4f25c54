// The processor that intrinsics.h and tiles.h model. It needs a real one with AVX2, which SIMDe builds on.
#include <cstdlib>

#include "cpu/avx512_model/tiles.h"
#include "cpu/isa.h"

namespace octad::cpu {

bool processor_runs(Isa isa) {
  if (isa == Isa::kScalar || isa == Isa::kNeon) return isa == Isa::kScalar;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool processor_has_dot_products() { return std::getenv("OCTAD_MODEL_LACKS_VNNI") == nullptr; }

bool processor_multiplies_subnormals() { return false; }

bool enable_matrix_registers() {
  test::TileModel::is_permitted = true;
  return true;
}

}  // namespace octad::cpu
