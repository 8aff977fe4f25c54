// The steps of formats/weight_rule.h that each element takes, with the same bits. `RowKernels` says what each computes.
#pragma once

#include <cstdint>

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/runs.h"

namespace octad::cpu::kernels {

constexpr uint32_t kFloatSignBit = ~kFloatMagnitudeMask;

template <class V>
void widen_reaches(const float* x, int64_t count, int width, Reach* reaches) {
  constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (int64_t first = 0; first < count; first += width, ++reaches) {
    const int64_t end = count - first < width ? count : first + width;
    // As unsigned integers, negative numbers order by their magnitudes, and above all others.
    auto below = splat<V>(reaches->below | kFloatSignBit);
    auto above = splat<V>(reaches->above | kFloatSignBit);
    const auto include = [&](typename V::Bits bits) {
      below = V::max(below, bits);
      above = V::max(above, bits ^ kFloatSignBit);
    };
    int64_t i = first;
    for (; i + V::kLanes <= end; i += V::kLanes) include(as_bits<V>(V::load(x + i)));
    if (i < end) include(load_as<Ints<V>>(kIndices) < static_cast<int32_t>(end - i) ? as_bits<V>(V::load(x + i)) : 0);
    *reaches = {V::reduce_max(below) ^ kFloatSignBit, V::reduce_max(above) ^ kFloatSignBit};
  }
}

template <class V>
OCTAD_INLINE typename V::Floats clamped(typename V::Floats values, typename V::Floats least, typename V::Floats most) {
  return V::at_most(values > least ? values : least, most);
}

/// A lane takes a candidate, so groups of any width fill the vectors, and no sum goes across lanes.
template <class V>
void add_errors(const float* x, int64_t count, Search& search) {
  constexpr int kLowBits = 15;
  const auto global = V::broadcast(search.global);
  const auto unit = V::broadcast(search.unit);
  const auto lowest = splat<V>(float_bits(search.levels.least_normal));
  const uint32_t rounding_bits = search.levels.rounding_bits();
  for (int first = 0; first < WeightRule::kCandidates; first += V::kLanes) {
    const auto scale = V::load(search.scales + first);
    const auto inverse = V::load(search.inverses + first);
    const auto least = search.levels.least - V::load(search.zeros + first);
    const auto most = search.levels.most - V::load(search.zeros + first);
    // The sum of the upper parts cannot overflow, and then tells what the whole sum lost by wrapping around.
    typename V::Bits wrapped{};
    typename V::Bits upper{};
    for (int64_t i = 0; i < count; ++i) {
      const auto value = V::broadcast(x[i]);
      const auto scaled = clamped<V>(value * inverse, least, most);
      const auto addend = as_floats<V>(V::max(as_bits<V>(scaled) & kFloatInfinityBits, lowest) + rounding_bits);
      const auto off = ((scaled + addend - addend) * scale * global - value) * unit;
      // As an unsigned integer, a NaN of either sign is above the limit.
      const auto limit = splat<V>(float_bits(WeightRule::kLargestError));
      const auto error = V::truncate(as_floats<V>(V::min(as_bits<V>(off * off), limit)));
      wrapped += error;
      upper += error >> kLowBits;
    }
    const auto lower = wrapped - (upper << kLowBits);
    for (int lane = 0; lane < V::kLanes; ++lane) {
      search.errors[first + lane] += (uint64_t{upper[lane]} << kLowBits) + lower[lane];
    }
  }
}

template <class V>
void divide(const WeightRule& rule, float* x, int64_t count, GroupFactors scales) {
  const auto steps = [&rule](const void* from, void* to, int64_t whole, Factors<V> factors) {
    with_float_dtype(rule.working_dtype, [&]<DType kWorking>() {
      for (int64_t i = 0; i < whole; i += V::kLanes) {
        const auto exact = rounded<V, kWorking>(load_elements<V, DType::kFloat32>(from, i) / factors.at(i));
        const auto untied = as_floats<V>(exact == 0 ? kFloatSignBit : (as_bits<V>(exact) - 1) | 1);
        store_elements<V, DType::kFloat32>(to, i, rule.rounds_ties_down ? untied : exact);
      }
    });
  };
  with_factors<V>({x, sizeof(float)}, {x, sizeof(float)}, count, scales, steps);
}

template <class V>
OCTAD_INLINE typename V::Bits e2m1_codes(typename V::Floats values) {
  const uint32_t one = float_bits(1);
  const auto magnitude = V::min(as_bits<V>(values) & kFloatMagnitudeMask, splat<V>(float_bits(kE2M1Max)));
  const auto binade = V::max(magnitude & kFloatInfinityBits, splat<V>(one));
  // The last place of the addend is the code's, so the addition rounds and leaves the count of steps in the low bits.
  const auto addend = binade + (22U << 23);
  const auto steps = as_bits<V>(as_floats<V>(magnitude) + as_floats<V>(addend)) - addend;
  return (steps + ((binade - one) >> 22)) | (as_bits<V>(values) >> 28 & 8);
}

template <class V>
void encode_levels(Element element, const float* scaled, int64_t count, GroupFactors zeros, uint8_t* codes) {
  const Levels levels = Levels::of(element);
  // `V::pack` takes signed bytes.
  const uint8_t bias = levels.has_zeros() ? 128 : 0;
  const auto steps = [=](const void* from, void* to, int64_t whole, Factors<V> factors) {
    for (int64_t i = 0; i < whole; i += kStep<V>) {
      typename V::Bits parts[4];
      OCTAD_UNROLL
      for (int part = 0; part < 4; ++part) {
        const auto values = load_elements<V, DType::kFloat32>(from, i + part * V::kLanes);
        const auto zero = factors.at(i + part * V::kLanes);
        const auto code = element == Element::kE2M1
                              ? e2m1_codes<V>(values)
                              : V::round(clamped<V>(values, levels.least - zero, levels.most - zero)) + V::round(zero);
        const auto is_number = values == values;  // NOLINT(misc-redundant-expression)
        parts[part] = (is_number ? code : 0) - bias;
      }
      V::store_packed(static_cast<uint8_t*>(to) + i, V::pack(parts) + bias);
    }
  };
  with_factors<V>({scaled, sizeof(float)}, {codes, 1}, count, zeros, steps);
}

template <class V>
void decode_levels(Element element, const uint8_t* codes, int64_t count, GroupFactors zeros, float* to) {
  const auto steps = [=](const void* from, void* levels, int64_t whole, Factors<V> factors) {
    for (int64_t i = 0; i < whole; i += V::kLanes) {
      const auto code = V::load_uint8(static_cast<const uint8_t*>(from) + i);
      auto level = floats_of_ints<V>(reinterpret_cast<Ints<V>>(code));
      if (element == Element::kE2M1) {
        const auto magnitude = code & 7;
        const auto above_half = (magnitude == 1 ? 0 : magnitude) << 22;
        level = as_floats<V>((magnitude == 0 ? 0 : above_half + float_bits(0.5f)) | (code & 8) << 28);
      }
      store_elements<V, DType::kFloat32>(levels, i, level - factors.at(i));
    }
  };
  with_factors<V>({codes, 1}, {to, sizeof(float)}, count, zeros, steps);
}

/// Padding passes, since every format has the code 0.
template <class V>
bool any_above(const uint8_t* bytes, int64_t count, uint8_t bias, uint8_t most) {
  using Bytes = typename V::Bytes;
  Bytes largest{};
  in_multiples<kStep<V>>(count, {{bytes, 1}}, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    Bytes own = largest;
    for (int64_t i = 0; i < whole; i += kStep<V>)
      own = V::max(own, load_as<Bytes>(static_cast<char*>(at[0]) + i) + bias);
    largest = own;
  });
  return V::reduce_max(reinterpret_cast<typename V::Bits>(largest > most)) != 0;
}

}  // namespace octad::cpu::kernels
