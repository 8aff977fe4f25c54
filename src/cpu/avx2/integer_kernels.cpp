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
    Bits products;
    asm volatile(
        "vpmaddubsw %2, %3, %1\n\t"
        "vpmaddwd %4, %1, %1\n\t"
        "vpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(a), "x"(w), "x"(Bits{} + 0x00010001U));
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

constinit const Multiplier kIntegers = kernels::make_integer_multiplier<Quads, Tiling>("vpmaddubsw", 32);

}  // namespace octad::cpu::avx2
