// The rules that turn a block of weights into a scale, a zero point and codes, for every element.
#pragma once

#include <cfloat>
#include <cstdint>

#include "formats/block_scale.h"
#include "octad/format.h"

namespace octad {

/// The values that an element's codes stand for, as a float type that may consist of subnormals alone.
struct Levels {
  float least;
  float most;
  float least_normal = 256;
  uint32_t mantissa_bits = 8;

  static OCTAD_INLINE constexpr Levels of(Element element) {
    switch (element) {
      case Element::kE4M3: return {-kE4M3Max, kE4M3Max, 0x1p-6f, 3};
      case Element::kE4M3Fnuz: return {-kE4M3Max / 2, kE4M3Max / 2, 0x1p-7f, 3};
      case Element::kE2M1: return {-kE2M1Max, kE2M1Max, 1, 1};
      case Element::kInt2: return {-2, 1};
      case Element::kInt3: return {-4, 3};
      case Element::kInt4: return {-8, 7};
      case Element::kInt8: return {INT8_MIN, INT8_MAX};
      case Element::kUInt2: return {0, 3};
      case Element::kUInt3: return {0, 7};
      case Element::kUInt4: return {0, 15};
      default: return {0, UINT8_MAX};
    }
  }

  [[nodiscard]] OCTAD_INLINE bool has_zeros() const { return least == 0; }

  /// Added to a binade's bits, this gives a number whose last place is the step between that binade's levels. Adding
  /// the number to a value of either sign therefore rounds it.
  [[nodiscard]] OCTAD_INLINE uint32_t rounding_bits() const { return ((23 - mantissa_bits) << 23) + (1U << 22); }

  /// The nearest level less `zero`: ties go to even, and it saturates.
  [[nodiscard]] OCTAD_INLINE float nearest(float scaled, float zero) const {
    const float clamped = scaled < least - zero ? least - zero : scaled > most - zero ? most - zero : scaled;
    const uint32_t binade = float_bits(clamped) & kFloatInfinityBits;
    const uint32_t lowest = float_bits(least_normal);
    const float addend = float_from_bits((binade > lowest ? binade : lowest) + rounding_bits());
    return clamped + addend - addend;
  }
};

/// How far a block reaches on each side of 0, as the bits of magnitudes. They are compared as integers, so a NaN wins.
struct Reach {
  uint32_t below = 0;
  uint32_t above = 0;

  OCTAD_INLINE void include(float value) {
    const uint32_t bits = float_bits(value) & kFloatMagnitudeMask;
    const bool is_below = bits != float_bits(value);
    below = is_below && bits > below ? bits : below;
    above = !is_below && bits > above ? bits : above;
  }

  [[nodiscard]] OCTAD_INLINE uint32_t amax_bits() const { return below > above ? below : above; }
};

struct Encoding {
  /// As it is stored.
  float scale;
  /// Of the scale times the global scale.
  float inverse;
  float zero;
};

struct WeightRule {
  /// The clipping search tries this many ranges. The first is the whole one.
  static constexpr int kCandidates = 16;
  /// The squared error of decoding a block's largest magnitude as 0, and the most that one value adds to a sum.
  static constexpr float kLargestError = 0x1p30f;

  Element element = Element::kInt4;
  /// As in `QuantizeRule`, or `kE4M3` under a global scale.
  DType scale_dtype = DType::kFloat32;
  bool searches = false;
  /// As in `QuantizeVariant`.
  bool fills_range = false;
  bool divides = false;
  bool rounds_ties_down = false;
  float amax_floor = kSmallestAmax;
  float amax_cap = FLT_MAX;
  /// The type to which ranges and quotients are rounded.
  DType working_dtype = DType::kFloat32;

  /// Whether codes come from a `quotient` and not from a product with the inverse, which may miss a tie.
  [[nodiscard]] OCTAD_INLINE bool takes_quotients() const { return divides || rounds_ties_down; }

  /// The value to round to the nearest level. No tie has odd bits, so the next odd bits toward zero break one.
  [[nodiscard]] OCTAD_INLINE float quotient(float value, float scale) const {
    const float exact = as_worked(value / scale);
    if (!rounds_ties_down) return exact;
    return exact == 0 ? -0.0f : float_from_bits((float_bits(exact) - 1) | 1);
  }

  [[nodiscard]] OCTAD_INLINE bool has_float8_codes() const {
    return element == Element::kE4M3 || element == Element::kE4M3Fnuz;
  }

  [[nodiscard]] OCTAD_INLINE QuantizeRule float8_rule() const {
    return {element == Element::kE4M3 ? DType::kE4M3 : DType::kE4M3Fnuz, scale_dtype};
  }

  /// A value's share in its matrix's `amax_bits`. A NaN or infinity has none, so that it spoils only its own block.
  static OCTAD_INLINE uint32_t finite_magnitude_bits(float value) {
    const uint32_t bits = float_bits(value) & kFloatMagnitudeMask;
    return bits < kFloatInfinityBits ? bits : 0;
  }

  /// nvfp4's, which gives the largest block the largest e4m3 scale. It never falls as `amax_bits` grows.
  static OCTAD_INLINE float global_scale(uint32_t amax_bits) {
    return floored(float_from_bits(amax_bits)) / (kE2M1Max * kE4M3Max);
  }

  /// The steps grow from 1.6% to 7%, since wide codes gain only from slight clipping and 2-bit ones from heavy.
  static OCTAD_INLINE float shrinkage(int candidate) {
    return 1 - static_cast<float>(candidate * (candidate + 7)) / 512;
  }

  /// `global` is 1 where there is no global scale.
  [[nodiscard]] OCTAD_INLINE Encoding encoding(Reach reach, float global, int candidate) const {
    const float nan = float_from_bits(kFloatNanBits);
    if (reach.amax_bits() >= kFloatInfinityBits) return {nan, nan, 0};
    const Levels levels = Levels::of(element);
    const float below = float_from_bits(reach.below) * shrinkage(candidate);
    const float above = float_from_bits(reach.above) * shrinkage(candidate);
    if (fills_range) {
      const float upper = bounded(above) / levels.most;
      const float lower = levels.has_zeros() ? 0 : bounded(below) / -levels.least;
      const float scale = as_stored(upper > lower ? upper : lower);
      return {scale, QuantizeRule::inverse(scale), 0};
    }
    const float extent = levels.has_zeros() ? below + above : below > above ? below : above;
    const float scale = as_stored(as_worked(bounded(extent)) / (levels.most * global));
    const float zero = levels.has_zeros() && below > 0 ? levels.nearest(as_worked(below / scale), 0) : 0;
    return {scale, QuantizeRule::inverse(scale * global), zero};
  }

  /// A block whose scale is NaN gets the code 0, unless its codes have a NaN.
  [[nodiscard]] OCTAD_INLINE uint8_t code(float value, const Encoding& by) const {
    const float scaled = takes_quotients() ? quotient(value, by.scale) : value * by.inverse;
    if (has_float8_codes()) return float8_rule().code(scaled);
    if (element == Element::kE2M1) return e2m1_from_float(scaled);
    if ((float_bits(scaled) & kFloatMagnitudeMask) > kFloatInfinityBits) return 0;
    return static_cast<uint8_t>(static_cast<int>(Levels::of(element).nearest(scaled, by.zero) + by.zero));
  }

  /// What a block's errors are multiplied by before they are squared.
  static OCTAD_INLINE float error_unit(Reach reach) { return 0x1p15f / floored(float_from_bits(reach.amax_bits())); }

  /// A value's squared error once it is decoded. It is an integer, so that a sum does not depend on its order.
  static OCTAD_INLINE uint32_t error(float value, const Levels& levels, const Encoding& by, float global, float unit) {
    const float off = (levels.nearest(value * by.inverse, by.zero) * by.scale * global - value) * unit;
    return static_cast<uint32_t>(off * off < kLargestError ? off * off : kLargestError);
  }

  /// The search keeps the first candidate of the least cost. One that clips also pays for all that rounding can hide
  /// in a sum of `count` errors, so it wins only if it truly beats the whole range.
  static OCTAD_INLINE uint64_t cost(int candidate, uint64_t errors, int64_t count) {
    return candidate == 0 ? errors : errors + count + (errors >> 20) + 1;
  }

 private:
  static OCTAD_INLINE float floored(float extent) { return extent > kSmallestAmax ? extent : kSmallestAmax; }

  [[nodiscard]] OCTAD_INLINE float bounded(float extent) const {
    return extent < amax_floor ? amax_floor : extent < amax_cap ? extent : amax_cap;
  }

  [[nodiscard]] OCTAD_INLINE float as_worked(float value) const { return rounded_to(working_dtype, value); }

  [[nodiscard]] OCTAD_INLINE float as_stored(float scale) const {
    // A scale of 0 would lose values that the least positive one still tells apart.
    constexpr float kLeastE4M3 = 0x1p-9f;
    if (scale_dtype == DType::kE4M3) return e4m3_to_float(e4m3_from_float(scale < kLeastE4M3 ? kLeastE4M3 : scale));
    return float8_rule().as_stored(scale);
  }
};

}  // namespace octad
