// Alone in its file, so that a test program can link a modelled processor in its place.
#include "cpu/isa.h"

#if defined(__linux__) && defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace octad::cpu {
namespace {

#if defined(__linux__) && defined(__x86_64__)
// From Linux 5.16 on, whose headers a build may not have: ARCH_GET_XCOMP_SUPP, ARCH_REQ_XCOMP_PERM and XTILEDATA.
constexpr int kGetSupportedState = 0x1021;
constexpr int kRequestState = 0x1023;
constexpr int kTileState = 18;

bool has_matrix_registers() {
  constexpr unsigned kBFloat16TilesAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  uint64_t state = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBFloat16TilesAndInt8) == kBFloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kGetSupportedState, &state) == 0 && (state >> kTileState & 1) != 0;
}

bool request_matrix_registers() { return syscall(SYS_arch_prctl, kRequestState, kTileState) == 0; }
#else
[[maybe_unused]] bool has_matrix_registers() { return false; }
bool request_matrix_registers() { return false; }
#endif

}  // namespace

bool processor_runs(Isa isa) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2) return has_avx2;
  if (isa == Isa::kAvx512) {
    return has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
  if (isa == Isa::kAmx) {
    static const bool has_amx = processor_runs(Isa::kAvx512) && has_matrix_registers();
    return has_amx;
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kScalar;
}

bool processor_has_dot_products() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool processor_multiplies_subnormals() {
#ifdef __x86_64__
  return __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

bool enable_matrix_registers() {
  static const bool is_permitted = request_matrix_registers();
  return is_permitted;
}

}  // namespace octad::cpu
