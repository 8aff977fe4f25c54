// The conversions of formats/minifloat.h, a vector at a time and with the same bits.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/common.h"
#include "formats/minifloat.h"

namespace octad::cpu::kernels {

template <DType kDType>
constexpr int64_t kElementBytes = size_bytes(kDType);

/// The float32 exponent field of E4M3's smallest normal value.
constexpr uint32_t kE4M3LeastExponent = 127 - 6;

template <class V>
OCTAD_INLINE typename V::Floats widen_e4m3(typename V::Bits codes) {
  const auto magnitude = codes & 0x7f;
  const auto as_normal = as_floats<V>((magnitude << 20) + ((kE4M3LeastExponent - 1) << 23));
  // Read as normal, a subnormal code is 2^-7 * (1 + m/8) where 2^-6 * m/8 is meant. The line from the one to the other
  // passes above all normal values.
  const auto as_subnormal = V::fma(as_normal, V::broadcast(2), V::broadcast(-0x1p-6f));
  const auto value = V::min(as_bits<V>(as_normal), as_bits<V>(as_subnormal)) | (codes ^ magnitude) << 24;
  return as_floats<V>(magnitude == kE4M3Nan ? splat<V>(kFloatNanBits) : value);
}

/// The low seven bits of the code of a magnitude that is not NaN.
template <class V>
OCTAD_INLINE typename V::Bits narrow_e4m3_magnitude(typename V::Floats magnitude) {
  const auto clamped = V::min(as_bits<V>(magnitude), as_bits<V>(V::broadcast(kE4M3Max)));
  // The last place of the addend is the code's, so the addition rounds and leaves the count of steps in the low bits.
  const auto exponent = V::max(clamped & kFloatInfinityBits, splat<V>(kE4M3LeastExponent << 23));
  const auto addend = exponent + (20U << 23);
  const auto steps = as_bits<V>(as_floats<V>(clamped) + as_floats<V>(addend)) - addend;
  return (exponent >> 20) + steps - (kE4M3LeastExponent << 3);
}

/// The vector that starts at element `index`.
template <class V, DType kDType>
OCTAD_INLINE typename V::Floats load_elements(const void* base, int64_t index) {
  const void* from = static_cast<const char*>(base) + index * kElementBytes<kDType>;
  if constexpr (kDType == DType::kFloat32) return V::load(static_cast<const float*>(from));
  if constexpr (kDType == DType::kFloat16) return V::load_float16(from);
  if constexpr (kDType == DType::kBFloat16) return as_floats<V>(V::load_uint16(from) << 16);
  if constexpr (kDType == DType::kE4M3) return widen_e4m3<V>(V::load_uint8(from));
}

template <class V, DType kDType>
OCTAD_INLINE void store_elements(void* base, int64_t index, typename V::Floats values) {
  void* to = static_cast<char*>(base) + index * kElementBytes<kDType>;
  const auto bits = as_bits<V>(values);
  const auto is_number = values == values;  // NOLINT(misc-redundant-expression)
  if constexpr (kDType == DType::kFloat32) {
    V::store(static_cast<float*>(to), values);
  } else if constexpr (kDType == DType::kFloat16) {
    V::store_float16(to, as_floats<V>(is_number ? bits : splat<V>(kFloatMagnitudeMask)));
  } else {
    static_assert(kDType == DType::kBFloat16);
    const auto rounded = bits + 0x7fff + ((bits >> 16) & 1);
    V::store_uint16(to, (is_number ? rounded : splat<V>(kFloatMagnitudeMask)) >> 16);
  }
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

}  // namespace octad::cpu::kernels
