// The processor that intrinsics.h models. It needs a real one with AVX2, which SIMDe builds on.
#include "cpu/isa.h"

namespace octad::cpu {

bool processor_runs(Isa isa) {
  if (isa != Isa::kAvx2 && isa != Isa::kAvx512) return isa == Isa::kScalar;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

}  // namespace octad::cpu
