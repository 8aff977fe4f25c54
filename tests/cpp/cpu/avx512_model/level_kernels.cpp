// Linked ahead of the library, this takes the place of its file of the same name.
#include "cpu/avx512_model/intrinsics.h"

namespace {

// Inlined into every unrolled kernel, SIMDe's version takes most of the file's time to compile.
__attribute__((noinline)) __m512i dpwssd(__m512i sums, __m512i a, __m512i b) { return _mm512_dpwssd_epi32(sums, a, b); }

}  // namespace

#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 dpwssd  // NOLINT(readability-identifier-naming)

// After the model, whose macros it needs.
#include "cpu/avx512/level_kernels.cpp"  // NOLINT(bugprone-suspicious-include)
