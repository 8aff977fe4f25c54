// Weight-only products with `vpmaddwd`.
#include "cpu/avx2/byte_limbs.h"
#include "cpu/avx2/vector.h"
#include "cpu/kernels/fixed_point.h"

namespace octad::cpu::avx2 {
namespace {

struct Pairs {
  using Vector = avx2::Vector;
  using Bits = Vector::Bits;

  // In place and in the order written, as `Vector::accumulate` is.
  static OCTAD_INLINE void accumulate(Bits& sums, Bits a, Bits w) {
    Bits products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=x"(products) : "x"(a), "x"(w));
  }
};

// Twelve sums fit beside two vectors of weights, an activation and a product. Decoding needs four more registers.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 6;
};

template <Coding kCoding>
consteval TileKernel lone_token_kernel() {
  constexpr auto kWordKernel = &kernels::multiply_groups<kernels::PairDecoder<Pairs, kCoding, kMaxTilePanels>, 1>;
  return {ByteLimbs<kCoding, kWordKernel>::multiply, kMaxTilePanels};
}

}  // namespace

constinit const LevelMultipliers kLevels = []() consteval {
  LevelMultipliers table = kernels::make_pair_multipliers<Pairs, Tiling>("vpmaddwd", 32);
  table.uint4.streaming[0] = lone_token_kernel<Coding::kUInt4>();
  table.e2m1.streaming[0] = lone_token_kernel<Coding::kE2M1>();
  return table;
}
();

}  // namespace octad::cpu::avx2
