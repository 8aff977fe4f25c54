// A cheaper decoder of FP8 panels for one token, where decoding is nearly all the work.
//
// A code's bits go straight into a float32 of 2^-120 times its value, with no store and no conversion. Subnormal codes
// so become subnormal floats, which Zen 3 multiplies at full speed, and Intel's processors only with microcode.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/avx2/vector.h"
#include "cpu/kernels/decoders.h"

namespace octad::cpu::avx2 {

/// Of the two vectors of each panel, the first has the even rows and the second the odd ones.
struct AlternateRows : kernels::FloatArithmetic<Vector> {
  template <int kVectors>
  static OCTAD_INLINE void end_segment(const Tile& tile, const Lanes (&sums)[1][kVectors]) {
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      const Lanes even = sums[0][v];
      const Lanes odd = sums[0][v + 1];
      kernels::add_scaled<Vector>(tile, 0, v, __builtin_shufflevector(even, odd, 0, 8, 1, 9, 2, 10, 3, 11));
      kernels::add_scaled<Vector>(tile, 0, v + 1, __builtin_shufflevector(even, odd, 4, 12, 5, 13, 6, 14, 7, 15));
    }
  }
};

template <int kPanels>
class SubnormalDecoder {
 public:
  using Arithmetic = AlternateRows;
  static constexpr int kVectors = 2 * kPanels;
  struct Scratch {};

  OCTAD_INLINE SubnormalDecoder(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

  OCTAD_INLINE void advance(int64_t k) const { kernels::prefetch_codes<kPanels>(tile_, k * kPanelRows); }

  [[nodiscard]] OCTAD_INLINE Vector::Floats load(int64_t k, int step, int vector) const {
    const auto pairs = kernels::load_as<__m256i>(tile_.codes[vector / 2] + (k + step / 2 * 2) * kPanelRows);
    // One code of each pair times 16, with its sign extended: a bfloat16 but for some bits that are masked below.
    const auto halves =
        reinterpret_cast<Vector::Bits>(_mm256_maddubs_epi16(_mm256_set1_epi16(step % 2 == 0 ? 16 : 16 << 8), pairs));
    return kernels::as_floats<Vector>((vector % 2 == 0 ? halves << 16 : halves) & 0x87f00000U);
  }

 private:
  const Tile& tile_;
};

}  // namespace octad::cpu::avx2
