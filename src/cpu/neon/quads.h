// What both kinds of int8 products on Arm share. `IntegerArithmetic` documents the members.
#pragma once

#include <arm_neon.h>

#include <cstdint>

#include "cpu/neon/vector.h"

namespace octad::cpu::neon {

struct SignedQuads {
  using Vector = neon::Vector;
  using Bits = Vector::Bits;
  static constexpr int kWeightOffset = 0;
  static constexpr bool kSaturates = false;

  static OCTAD_INLINE uint32_t reduce_add(Bits a) { return vaddvq_u32(a); }
};

/// A panel is four vectors wide, and the registers hold 24 sums beside a line of it.
struct IntegerTiling {
  static constexpr int kStreamingPanels[] = {4, 2, 2, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 6;
  static constexpr int kDotTokens = 4;
};

}  // namespace octad::cpu::neon
