// int8 products with AVX-512 VNNI.
#include "cpu/avx512/tiling.h"
#include "cpu/avx512/vnni.h"
#include "cpu/kernels/table.h"

namespace octad::cpu::avx512 {
namespace {

// One side of `vpdpbusd` is unsigned. With the weights there, the offset's share of a sum depends only on the token.
struct Quads {
  using Vector = avx512::Vector;
  using Bits = Vector::Bits;
  static constexpr int kWeightOffset = 128;
  static constexpr bool kSaturates = false;

  static OCTAD_INLINE Bits activations(Bits codes) { return codes; }
  static OCTAD_INLINE Bits weights(Bits codes) { return codes ^ 0x80808080U; }

  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) { add_byte_products(sums, w, a); }

  static OCTAD_INLINE uint32_t reduce_add(Bits a) {
    const auto half = __builtin_shufflevector(a, a, 0, 1, 2, 3, 4, 5, 6, 7) +
                      __builtin_shufflevector(a, a, 8, 9, 10, 11, 12, 13, 14, 15);
    auto rest = __builtin_shufflevector(half, half, 0, 1, 2, 3) + __builtin_shufflevector(half, half, 4, 5, 6, 7);
    rest += __builtin_shufflevector(rest, rest, 2, 3, 0, 1);
    return rest[0] + rest[1];
  }
};

}  // namespace

constinit const Multiplier kIntegerDots = kernels::make_integer_multiplier<Quads, Tiling>("vpdpbusd", 128);

}  // namespace octad::cpu::avx512
