// Weight-only products with AVX-512 VNNI.
#include "cpu/avx512/byte_limbs.h"
#include "cpu/avx512/vnni.h"
#include "cpu/kernels/fixed_point.h"

namespace octad::cpu::avx512 {
namespace {

struct Pairs {
  using Vector = avx512::Vector;
  using Bits = Vector::Bits;

  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) { add_pair_products(sums, w, a); }
};

// Decoding takes few instructions, so streaming gains little beyond four tokens.
struct PairTiling {
  static constexpr int kStreamingPanels[] = {4, 4, 4, 4};
  static constexpr int kBlockedPanels = 2;
  static constexpr int kBlockedTokens = 12;
};

}  // namespace

constinit const LevelMultipliers kLevelDots = []() consteval {
  LevelMultipliers table = kernels::make_pair_multipliers<Pairs, PairTiling>("vpdpwssd", 64);
  table.uint4.streaming[0] = {multiply_byte_limbs<Coding::kUInt4>, kMaxTilePanels};
  table.e2m1.streaming[0] = {multiply_byte_limbs<Coding::kE2M1>, kMaxTilePanels};
  return table;
}
();

}  // namespace octad::cpu::avx512
