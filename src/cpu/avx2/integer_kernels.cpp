// int8 products without VNNI.
//
// `vpmaddubsw` multiplies 32 bytes at once, half again as fast as products of 16-bit integers, but saturates the sum
// of each pair at 16 bits. The weights are its unsigned side, up to 255, so a pair of activations is safe if its sum is
// within 128 of zero. Nearly all are, and the driver spills one code of each other pair to a list.
#include "cpu/avx2/vector.h"
#include "cpu/kernels/table.h"

namespace octad::cpu::avx2 {
namespace {

struct Quads {
  using Vector = avx2::Vector;
  using Bits = Vector::Bits;
  static constexpr int kWeightOffset = 128;
  static constexpr bool kSaturates = true;

  static OCTAD_INLINE Bits activations(Bits codes) { return codes; }
  static OCTAD_INLINE Bits weights(Bits codes) { return codes ^ 0x80808080U; }

  // In place and in the order written, as `Vector::accumulate` is.
  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) {
    const __m256i pairs = _mm256_maddubs_epi16(reinterpret_cast<__m256i>(w), reinterpret_cast<__m256i>(a));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
};

// For dot kernels, which take any activations at the price of a second product. The magnitudes of the positive and of
// the negative ones are the unsigned side in turn. A pair's sum may be 2^15, so it is its negative that is formed.
struct DotQuads {
  using Vector = avx2::Vector;
  using Bits = Vector::Bits;
  static constexpr int kWeightOffset = 0;

  struct Magnitudes {
    __m256i positive;
    __m256i negative;
  };

  static OCTAD_INLINE Magnitudes activations(Bits codes) {
    const auto all = reinterpret_cast<__m256i>(codes);
    const __m256i positive = _mm256_max_epi8(all, _mm256_setzero_si256());
    return {positive, _mm256_sub_epi8(positive, all)};
  }

  static OCTAD_INLINE __m256i weights(Bits codes) { return reinterpret_cast<__m256i>(codes); }

  static OCTAD_INLINE void accumulate(Bits& sums, const Magnitudes& a, __m256i w) {
    const __m256i negated = _mm256_sub_epi16(_mm256_maddubs_epi16(a.negative, w), _mm256_maddubs_epi16(a.positive, w));
    sums += reinterpret_cast<Bits>(_mm256_madd_epi16(negated, _mm256_set1_epi16(-1)));
    asm volatile("" : "+x"(sums));
  }

  static OCTAD_INLINE uint32_t reduce_add(Bits a) {
    a += __builtin_shufflevector(a, a, 4, 5, 6, 7, 0, 1, 2, 3);
    a += __builtin_shufflevector(a, a, 2, 3, 0, 1, 6, 7, 4, 5);
    return (a + __builtin_shufflevector(a, a, 1, 0, 3, 2, 5, 4, 7, 6))[0];
  }
};

// Two constants and a product leave room for ten sums.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 2, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 5;
  static constexpr int kDotTokens = 2;
};

}  // namespace

constinit const Multiplier kIntegers = kernels::make_integer_multiplier<Quads, Tiling, DotQuads>("vpmaddubsw", 32);

}  // namespace octad::cpu::avx2
