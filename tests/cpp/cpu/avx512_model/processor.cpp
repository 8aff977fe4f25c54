// The processor that kernels.cpp models. It needs a real one with AVX2, which SIMDe builds on.
#include "cpu/isa.h"

namespace octad::cpu {

bool processor_runs(Isa isa) {
  return isa == Isa::kScalar || (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
}

}  // namespace octad::cpu
