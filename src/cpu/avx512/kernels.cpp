#include "cpu/avx512/tiling.h"
#include "cpu/avx512/vector.h"
#include "cpu/kernels/table.h"
#include "cpu/x86/interleave.h"

namespace octad::cpu::avx512 {

constinit const Kernels kKernels = kernels::make_table<Vector, Tiling>(
    &kRowKernels, x86::interleave<Vector>, &avx2::kIntegers, &avx2::kLevels, &kIntegerDots, &kLevelDots);

}  // namespace octad::cpu::avx512
