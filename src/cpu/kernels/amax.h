// From values to the largest magnitudes of their groups, and from those to scales. `RowKernels` says what each kernel
// computes; the bits are those of formats/block_scale.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/kernels/runs.h"

namespace octad::cpu::kernels {

/// Magnitudes order as their bits do, so they are compared without being widened.
template <class V, DType kDType>
class Magnitudes {
 public:
  using Lane = std::conditional_t<kDType == DType::kFloat32, uint32_t, uint16_t>;

  /// The float32 bits of the largest of `count` elements, of which `readable` may be loaded.
  template <bool kSkipsNonFinite>
  static OCTAD_INLINE uint32_t largest(const Lane* x, int64_t count, int64_t readable) {
    Lanes most{};
    if (count >= kLanes) {
      most = magnitudes<kSkipsNonFinite>(load(x + count - kLanes));
      for (int64_t i = 0; i + kLanes < count; i += kLanes)
        most = V::max(most, magnitudes<kSkipsNonFinite>(load(x + i)));
    } else {
      Lane first[kLanes] = {};
      if (readable < kLanes) memcpy(first, x, count * sizeof(Lane));
      const Lanes elements = load(readable < kLanes ? first : x);
      most = magnitudes<kSkipsNonFinite>(load(kIndices) < static_cast<Lane>(count) ? elements : 0);
    }
    const auto bits = reinterpret_cast<typename V::Bits>(most);
    if constexpr (kDType == DType::kFloat32) return V::reduce_max(bits);
    const uint32_t upper = V::reduce_max(V::max(bits, bits << 16));
    return kDType == DType::kBFloat16 ? upper & 0xffff0000 : float_bits(float16_to_float(upper >> 16));
  }

 private:
  using Lanes = std::conditional_t<kDType == DType::kFloat32, typename V::Bits, typename V::Words>;
  static constexpr int kLanes = V::kLanes * sizeof(float) / sizeof(Lane);
  static constexpr Lane kIndices[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                      16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

  static OCTAD_INLINE Lanes load(const Lane* from) {
    Lanes lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }

  template <bool kSkipsNonFinite>
  static OCTAD_INLINE Lanes magnitudes(Lanes elements) {
    constexpr Lane kMask = kDType == DType::kFloat32 ? kFloatMagnitudeMask : 0x7fff;
    constexpr Lane kInfinity = kDType == DType::kFloat32   ? kFloatInfinityBits
                               : kDType == DType::kFloat16 ? 0x7c00
                                                           : 0x7f80;
    const Lanes all = elements & kMask;
    return kSkipsNonFinite ? (all < kInfinity ? all : 0) : all;
  }
};

template <class V, DType kDType>
void raise_each_amax(const void* x, int64_t count, bool skips_non_finite, uint32_t* amax_bits) {
  const uint32_t limit = skips_non_finite ? kFloatInfinityBits : UINT32_MAX;
  const Operand operands[] = {{x, kElementBytes<kDType>}, {amax_bits, sizeof(uint32_t), true}};
  in_multiples<V::kLanes>(count, operands, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    for (int64_t i = 0; i < whole; i += V::kLanes) {
      const auto bits = as_bits<V>(load_elements<V, kDType>(at[0], i)) & kFloatMagnitudeMask;
      const auto before = as_bits<V>(load_elements<V, DType::kFloat32>(at[1], i));
      store_elements<V, DType::kFloat32>(at[1], i, as_floats<V>(V::max(before, bits < limit ? bits : 0)));
    }
  });
}

template <class V>
void raise_group_amax(const void* x, DType dtype, int64_t count, int width, bool skips_non_finite,
                      uint32_t* amax_bits) {
  with_float_dtype(dtype, [=]<DType kDType>() {
    if (width == 1) return raise_each_amax<V, kDType>(x, count, skips_non_finite, amax_bits);
    using Of = Magnitudes<V, kDType>;
    const auto* group = static_cast<const typename Of::Lane*>(x);
    uint32_t* entry = amax_bits;
    for (int64_t left = count; left > 0; ++entry) {
      const int64_t length = left < width ? left : width;
      uint32_t bits = Of::template largest<false>(group, length, left);
      if (bits >= kFloatInfinityBits && skips_non_finite) [[unlikely]] {
        bits = Of::template largest<true>(group, length, left);
      }
      *entry = bits > *entry ? bits : *entry;
      group += length;
      left -= length;
    }
  });
}

template <class V>
OCTAD_INLINE typename V::Floats as_stored(DType dtype, typename V::Floats scales) {
  if (dtype == DType::kFloat32) return scales;
  if (dtype == DType::kFloat16) return rounded<V, DType::kFloat16>(scales);
  if (dtype == DType::kBFloat16) return rounded<V, DType::kBFloat16>(scales);
  const auto power = ((as_bits<V>(scales) & kFloatMagnitudeMask) + 0x7fffff) >> 23 << 23;
  return as_floats<V>(power < kFloatInfinityBits ? V::max(power, splat<V>(1U << 22)) : splat<V>(kFloatNanBits));
}

template <class V>
void make_scales(const QuantizeRule& shared_rule, const uint32_t* amax_bits, float* scales, int count) {
  const QuantizeRule rule = shared_rule;  // A vector store may alias anything.
  for (int i = 0; i < count; i += V::kLanes) {
    auto scale = V::load(scales + i);
    if (amax_bits != nullptr) {
      const auto amax = load_elements<V, DType::kFloat32>(amax_bits, i);
      const auto capped = V::at_most(amax, V::broadcast(rule.amax_cap));
      const auto bounded = amax < rule.amax_floor ? V::broadcast(rule.amax_floor) : capped;
      const auto least =
          rule.uses_reciprocal ? bounded * rule.reciprocal_of_largest_code() : bounded / rule.largest_code();
      scale = scale > least ? scale : least;
      scale = as_bits<V>(amax) < kFloatInfinityBits ? scale : as_floats<V>(splat<V>(kFloatNanBits));
    }
    V::store(scales + i, as_stored<V>(rule.scale_dtype, scale));
  }
}

template <class V>
void invert(float* scales, int count) {
  for (int i = 0; i < count; i += V::kLanes) {
    const auto exact = as_bits<V>(1.0f / V::load(scales + i));
    // One step down from an infinity is the largest number of its sign.
    V::store(scales + i, as_floats<V>((exact & kFloatMagnitudeMask) == kFloatInfinityBits ? exact - 1 : exact));
  }
}

}  // namespace octad::cpu::kernels
