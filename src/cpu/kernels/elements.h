// The conversions of formats/minifloat.h, a vector at a time and with the same bits.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/common.h"
#include "formats/minifloat.h"

namespace octad::cpu::kernels {

template <DType kDType>
constexpr int64_t kElementBytes = size_bytes(kDType);

/// What sets the two kinds of 8-bit float apart: e4m3fnuz has half the values.
template <DType kCode>
constexpr float kLeastNormal = kCode == DType::kE4M3 ? 0x1p-6f : 0x1p-7f;
template <DType kCode>
constexpr uint32_t kLeastNormalExponent = kCode == DType::kE4M3 ? 127 - 6 : 127 - 7;

template <class V, DType kCode>
OCTAD_INLINE typename V::Floats widen_float8(typename V::Bits codes) {
  const auto magnitude = codes & 0x7f;
  const auto as_normal = as_floats<V>((magnitude << 20) + ((kLeastNormalExponent<kCode> - 1) << 23));
  // Read as normal, a subnormal e4m3 code is 2^-7 * (1 + m/8) where 2^-6 * m/8 is meant. The line from the one to the
  // other passes above all normal values.
  const auto as_subnormal = V::fma(as_normal, V::broadcast(2), V::broadcast(-kLeastNormal<kCode>));
  const auto value = V::min(as_bits<V>(as_normal), as_bits<V>(as_subnormal)) | (codes ^ magnitude) << 24;
  const auto is_nan = kCode == DType::kE4M3 ? magnitude == kE4M3Nan : codes == kFnuzNan;
  return as_floats<V>(is_nan ? splat<V>(kFloatNanBits) : value);
}

/// The low seven bits of a value's code. They saturate at 0x7e, and are 0x7f for a NaN.
template <class V, DType kCode>
OCTAD_INLINE typename V::Bits narrow_float8_magnitude(typename V::Floats value) {
  constexpr float kUnit = kLeastNormal<kCode> / kLeastNormal<DType::kE4M3>;
  const auto saturated =
      V::at_most(as_floats<V>(as_bits<V>(value) & kFloatMagnitudeMask), V::broadcast(kE4M3Max * kUnit));
  const auto clamped = V::min(as_bits<V>(saturated), as_bits<V>(V::broadcast(480 * kUnit)));
  // The last place of the addend is the code's, so the addition rounds and leaves the count of steps in the low bits.
  // Those start at what cancels the exponent's bias, modulo 256.
  constexpr uint32_t kRebias = 256 - (kLeastNormalExponent<kCode> + 20) * 8 % 256;
  const auto exponent = V::max(clamped & kFloatInfinityBits, splat<V>(kLeastNormalExponent<kCode> << 23));
  const auto sum = as_bits<V>(as_floats<V>(clamped) + as_floats<V>(exponent + ((20U << 23) + kRebias)));
  return (sum + (sum >> 20)) & 0xff;
}

/// The upper halves are the nearest bfloat16 values.
template <class V>
OCTAD_INLINE typename V::Bits round_upper_halves(typename V::Floats values) {
  const auto bits = as_bits<V>(values);
  const auto is_number = values == values;  // NOLINT(misc-redundant-expression)
  return is_number ? bits + 0x7fff + ((bits >> 16) & 1) : splat<V>(kFloatMagnitudeMask);
}

/// The vector that starts at element `index`.
template <class V, DType kDType>
OCTAD_INLINE typename V::Floats load_elements(const void* base, int64_t index) {
  const void* from = static_cast<const char*>(base) + index * kElementBytes<kDType>;
  if constexpr (kDType == DType::kFloat32) return V::load(static_cast<const float*>(from));
  if constexpr (kDType == DType::kFloat16) return V::load_float16(from);
  if constexpr (kDType == DType::kBFloat16) return as_floats<V>(V::load_uint16(from) << 16);
  if constexpr (kDType == DType::kInt8) return V::load_int8(from);
  if constexpr (kDType == DType::kE4M3 || kDType == DType::kE4M3Fnuz) {
    return widen_float8<V, kDType>(V::load_uint8(from));
  }
}

template <class V, DType kDType>
OCTAD_INLINE void store_elements(void* base, int64_t index, typename V::Floats values) {
  void* to = static_cast<char*>(base) + index * kElementBytes<kDType>;
  if constexpr (kDType == DType::kFloat32) {
    V::store(static_cast<float*>(to), values);
  } else if constexpr (kDType == DType::kFloat16) {
    const auto is_number = values == values;  // NOLINT(misc-redundant-expression)
    V::store_float16(to, as_floats<V>(is_number ? as_bits<V>(values) : splat<V>(kFloatMagnitudeMask)));
  } else {
    static_assert(kDType == DType::kBFloat16);
    V::store_uint16(to, round_upper_halves<V>(values) >> 16);
  }
}

/// The nearest values of a float type.
template <class V, DType kDType>
OCTAD_INLINE typename V::Floats rounded(typename V::Floats values) {
  if constexpr (kDType == DType::kBFloat16) return as_floats<V>(round_upper_halves<V>(values) & 0xffff0000);
  float narrow[V::kLanes];
  store_elements<V, kDType>(narrow, 0, values);
  return load_elements<V, kDType>(narrow, 0);
}

template <class V, DType kDType>
OCTAD_INLINE void store_first(void* base, int64_t index, int64_t count, typename V::Floats values) {
  float whole[V::kLanes];
  store_elements<V, kDType>(whole, 0, values);
  memcpy(static_cast<char*>(base) + index * kElementBytes<kDType>, whole, count * kElementBytes<kDType>);
}

/// Calls `body.operator()<dtype>()` for one of the three float types.
template <class Body>
OCTAD_INLINE void with_float_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat16: return body.template operator()<DType::kFloat16>();
    case DType::kBFloat16: return body.template operator()<DType::kBFloat16>();
    default: return body.template operator()<DType::kFloat32>();
  }
}

/// Likewise for one of the three types of code.
template <class Body>
OCTAD_INLINE void with_code_dtype(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kE4M3Fnuz: return body.template operator()<DType::kE4M3Fnuz>();
    case DType::kInt8: return body.template operator()<DType::kInt8>();
    default: return body.template operator()<DType::kE4M3>();
  }
}

}  // namespace octad::cpu::kernels
