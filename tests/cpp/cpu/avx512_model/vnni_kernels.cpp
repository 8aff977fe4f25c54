// Linked ahead of the library, this takes the place of its file of the same name.
#include "cpu/avx512_model/intrinsics.h"

namespace {

// Inlined into every unrolled kernel, SIMDe's version takes most of the file's time to compile.
__attribute__((noinline)) __m512i dpbusd(__m512i sums, __m512i a, __m512i b) { return _mm512_dpbusd_epi32(sums, a, b); }

}  // namespace

#undef _mm512_dpbusd_epi32
#define _mm512_dpbusd_epi32 dpbusd  // NOLINT(readability-identifier-naming)

// After the model, whose macros it needs.
#include "cpu/avx512/vnni_kernels.cpp"  // NOLINT(bugprone-suspicious-include)
