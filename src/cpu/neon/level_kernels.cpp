// Weight-only products. Arm multiplies 16-bit integers no faster than floats, so levels are decoded to those.
#include "cpu/kernels/table.h"
#include "cpu/neon/vector.h"

namespace octad::cpu::neon {
namespace {

// Beside the sums, registers hold a panel's codes and its zero points.
struct Tiling {
  static constexpr int kStreamingPanels[] = {2, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 6;
  static constexpr int kDotTokens = 0;
};

template <Coding kCoding>
consteval Multiplier make_multiplier() {
  return kernels::float_tile_kernels<Vector, Tiling, kernels::LevelsAsFloats<kCoding>::template Decoder>(
      kernels::Levels<Vector, kCoding>::kDecoderExponent);
}

}  // namespace

constinit const LevelMultipliers kLevels = {make_multiplier<Coding::kUInt4>(), make_multiplier<Coding::kUInt8>(),
                                            make_multiplier<Coding::kE2M1>()};

}  // namespace octad::cpu::neon
