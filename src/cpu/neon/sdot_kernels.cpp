// int8 products with Armv8.2's dot products.
#include "cpu/kernels/table.h"
#include "cpu/neon/quads.h"

namespace octad::cpu::neon {
namespace {

struct Quads : SignedQuads {
  static OCTAD_INLINE Bits activations(Bits codes) { return codes; }
  static OCTAD_INLINE Bits weights(Bits codes) { return codes; }

  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) {
    asm volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(w));
  }
};

}  // namespace

constinit const Multiplier kIntegerDots = kernels::make_integer_multiplier<Quads, IntegerTiling>("sdot", 32);

}  // namespace octad::cpu::neon
