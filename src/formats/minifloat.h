// Conversions between float32 and the narrow float types. All but E8M0 round to nearest even and keep subnormals.
#pragma once

#include <cstdint>

#include "formats/portable.h"

namespace octad {

constexpr uint32_t kFloatInfinityBits = 0x7f800000;
constexpr uint32_t kFloatNanBits = 0x7fc00000;
constexpr uint32_t kFloatMagnitudeMask = 0x7fffffff;
constexpr float kE4M3Max = 448.0f;
constexpr float kE2M1Max = 6.0f;
constexpr uint8_t kE4M3Nan = 0x7f;
constexpr uint8_t kFnuzNan = 0x80;
constexpr uint8_t kE8M0Nan = 0xff;

/// The magnitude bits of a narrow float, rounded from those of a finite float32. The caller handles overflow.
template <int kMantissaBits, int kBias>
OCTAD_INLINE uint32_t narrow_magnitude(uint32_t magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);
  if (kBias != 127 && magnitude < kSmallestNormal) {
    // The last place of this addend is the narrow type's subnormal step, so the addition does the rounding.
    constexpr uint32_t kAddend = kSmallestNormal + (uint32_t{kDropped} << 23);
    return float_bits(float_from_bits(magnitude) + float_from_bits(kAddend)) - kAddend;
  }
  const uint32_t is_odd = (magnitude >> kDropped) & 1;
  return (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + is_odd) >> kDropped;
}

/// The float32 bits of a finite narrow float's magnitude.
template <int kMantissaBits, int kBias>
OCTAD_INLINE uint32_t widen_magnitude(uint32_t magnitude) {
  constexpr uint32_t kSubnormalStep = uint32_t{128 - kBias - kMantissaBits} << 23;
  if (magnitude < (1U << kMantissaBits)) {
    return float_bits(static_cast<float>(magnitude) * float_from_bits(kSubnormalStep));
  }
  return (magnitude << (23 - kMantissaBits)) + (uint32_t{127 - kBias} << 23);
}

/// Saturates at 448, infinities too. Every NaN becomes 0x7f, as on a GPU.
OCTAD_INLINE uint8_t e4m3_from_float(float value) {
  const uint32_t bits = float_bits(value);
  const uint32_t magnitude = bits & kFloatMagnitudeMask;
  if (magnitude > kFloatInfinityBits) return kE4M3Nan;
  const uint32_t code = narrow_magnitude<3, 7>(magnitude);
  return static_cast<uint8_t>(((bits >> 24) & 0x80) | (code < kE4M3Nan ? code : kE4M3Nan - 1));
}

OCTAD_INLINE float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7fU;
  if (magnitude == kE4M3Nan) return float_from_bits(kFloatNanBits);
  return float_from_bits(((code & 0x80U) << 24) | widen_magnitude<3, 7>(magnitude));
}

/// The e4m3fnuz code of half the value. That type has no negative zero, and its NaN in that place.
OCTAD_INLINE uint8_t fnuz_from_e4m3(uint8_t code) {
  return (code & 0x7fU) == kE4M3Nan ? kFnuzNan : code == 0x80 ? 0 : code;
}

OCTAD_INLINE float fnuz_to_float(uint8_t code) {
  if (code == kFnuzNan) return float_from_bits(kFloatNanBits);
  return float_from_bits(((code & 0x80U) << 24) | widen_magnitude<3, 8>(code & 0x7fU));
}

/// Saturates at 6. The type has no NaN, so that becomes 0.
OCTAD_INLINE uint8_t e2m1_from_float(float value) {
  const uint32_t bits = float_bits(value);
  const uint32_t magnitude = bits & kFloatMagnitudeMask;
  if (magnitude > kFloatInfinityBits) return 0;
  const uint32_t code = narrow_magnitude<1, 1>(magnitude);
  return static_cast<uint8_t>(((bits >> 28) & 8) | (code < 7 ? code : 7));
}

/// Of the low four bits.
OCTAD_INLINE float e2m1_to_float(uint8_t code) {
  return float_from_bits(((code & 8U) << 28) | widen_magnitude<1, 1>(code & 7U));
}

/// The next power of two up from a magnitude; 0 gives 2^-127. What no byte reaches becomes NaN.
OCTAD_INLINE uint8_t e8m0_at_least(float value) {
  const uint32_t exponent = ((float_bits(value) & kFloatMagnitudeMask) + 0x7fffff) >> 23;
  return static_cast<uint8_t>(exponent < kE8M0Nan ? exponent : kE8M0Nan);
}

/// The byte of a value that `e8m0_to_float` gives.
OCTAD_INLINE uint8_t e8m0_of_power(float power) { return static_cast<uint8_t>(float_bits(power) >> 23); }

OCTAD_INLINE float e8m0_to_float(uint8_t code) {
  return float_from_bits(code == kE8M0Nan ? kFloatNanBits : code == 0 ? 1U << 22 : uint32_t{code} << 23);
}

OCTAD_INLINE uint16_t float16_from_float(float value) {
  const uint32_t bits = float_bits(value);
  const uint32_t magnitude = bits & kFloatMagnitudeMask;
  if (magnitude > kFloatInfinityBits) return 0x7fff;
  const uint32_t code = narrow_magnitude<10, 15>(magnitude);
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | (code < 0x7c00 ? code : 0x7c00));
}

OCTAD_INLINE float float16_to_float(uint16_t code) {
  const uint32_t magnitude = code & 0x7fffU;
  if (magnitude > 0x7c00) return float_from_bits(kFloatNanBits);
  const uint32_t wide = magnitude == 0x7c00 ? kFloatInfinityBits : widen_magnitude<10, 15>(magnitude);
  return float_from_bits(((code & 0x8000U) << 16) | wide);
}

OCTAD_INLINE uint16_t bfloat16_from_float(float value) {
  const uint32_t bits = float_bits(value);
  const uint32_t magnitude = bits & kFloatMagnitudeMask;
  if (magnitude > kFloatInfinityBits) return 0x7fff;
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | narrow_magnitude<7, 127>(magnitude));
}

OCTAD_INLINE float bfloat16_to_float(uint16_t code) { return float_from_bits(uint32_t{code} << 16); }

}  // namespace octad
