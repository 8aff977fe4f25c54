// int8 products for processors without `sdot`.
#include "cpu/kernels/table.h"
#include "cpu/neon/quads.h"

namespace octad::cpu::neon {
namespace {

// A product fits in 16 bits, but the sum of two may not, so each is widened as it is added to its neighbour.
struct Quads : SignedQuads {
  // Puts the first pair of each lane in the lower half of the vector, and the second pair in the upper one.
  static OCTAD_INLINE Bits activations(Bits codes) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(codes), order));
  }

  static OCTAD_INLINE Bits weights(Bits codes) { return activations(codes); }

  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) {
    Bits products;
    asm volatile(
        "smull %1.8h, %2.8b, %3.8b\n\t"
        "sadalp %0.4s, %1.8h\n\t"
        "smull2 %1.8h, %2.16b, %3.16b\n\t"
        "sadalp %0.4s, %1.8h"
        : "+w"(sums), "=&w"(products)
        : "w"(a), "w"(w));
  }
};

}  // namespace

constinit const Multiplier kIntegers = kernels::make_integer_multiplier<Quads, IntegerTiling>("smull", 8);

}  // namespace octad::cpu::neon
