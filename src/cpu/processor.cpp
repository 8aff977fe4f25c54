// Alone in its file, so that a test program can link a modelled processor in its place.
#include "cpu/isa.h"

namespace octad::cpu {

bool processor_runs(Isa isa) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2) return has_avx2;
  if (isa == Isa::kAvx512) {
    return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kScalar;
}

}  // namespace octad::cpu
