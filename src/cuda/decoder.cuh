// From packed codes (formats/gpu_fragments.h) to the 16-bit tall operand of a matrix product, in registers.
//
// A code is shifted into the bits of a float, which gives its value exactly but for a power of two, `kFactor`. The
// scale makes up for that, and so has about the size of its group's largest weight. For float16, each row's scales are
// also multiplied by the power of two that brings the largest just below 2^15, and its sums are divided by it. In
// bfloat16 only rows whose scales the factor would overflow need that: for E2M1, those of 2 or more.
//
// A kernel that scales its sums takes the values as they are, and applies both the scales and `kFactor` in float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/elements.cuh"
#include "formats/gpu_fragments.h"

namespace octad::cuda {

/// Each digit of `selector` names a byte of `word`, or with 4 a zero. Its top bit asks for copies of that byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t word, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bytes) : "r"(word), "r"(selector));
  return bytes;
}

/// Bytes `2 * index` and the next, each extended by its sign to 16 bits.
__device__ __forceinline__ uint32_t spread_bytes(uint2 codes, int index) {
  return permute(index < 2 ? codes.x : codes.y, index % 2 == 0 ? 0x9180 : 0xb3a2);
}

/// As `e8m0_to_float` of a byte in the place of a float's exponent, without selections. The last byte gives infinity,
/// which the product with 0 makes NaN.
__device__ __forceinline__ float widen_e8m0(uint32_t exponent_bits) {
  const float power = __uint_as_float(max(exponent_bits, 1U << 22));
  return fmaf(power, 0, power);
}

template <Coding kCoding, DType kType>
class Decoder {
  static constexpr bool kIsHalf = kType == DType::kFloat16;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

 public:
  static constexpr float kFactor = kCoding == Coding::kUInt4              ? (kIsHalf ? 8 : 64)
                                   : kCoding == Coding::kE2M1             ? (kIsHalf ? 4 : 0x1p126f)
                                   : kCoding == Coding::kUInt8 && kIsHalf ? 128
                                                                          : 256;
  /// A lane's words for 16 columns.
  static constexpr int kStepWords = bits_of(kCoding) / 4;

  /// What the scales of a lane's two rows are multiplied by, and what their finished sums are.
  struct Factors {
    float2 of_scales{kFactor, kFactor};
    float2 of_sums{1, 1};
  };

  /// From the exponents of the rows' largest scales. No code's value reaches 2 before its scale, so no weight
  /// overflows.
  static __device__ __forceinline__ Factors factors_for(uint32_t upper, uint32_t lower) {
    if (!kIsHalf) {
      // The largest exponent of a scale that `kFactor` leaves room for.
      constexpr uint32_t kMost = kCoding == Coding::kE2M1 ? 127 : 244;
      const uint2 excess{(max(upper, kMost) - kMost) << 23, (max(lower, kMost) - kMost) << 23};
      const auto times_power = [](float value, uint32_t bits) {
        return __uint_as_float(__float_as_uint(value) + bits);
      };
      return {{times_power(kFactor, -excess.x), times_power(kFactor, -excess.y)},
              {times_power(1, excess.x), times_power(1, excess.y)}};
    }
    // Both powers are then normal floats.
    const auto down = [](uint32_t exponent) { return (max(exponent, 15U) - 14) << 23; };
    return {{__uint_as_float((254U << 23) - down(upper)), __uint_as_float((254U << 23) - down(lower))},
            {__uint_as_float(down(upper)) * kFactor, __uint_as_float(down(lower)) * kFactor}};
  }

  /// What a group has for the lane's upper row, and in the high halves for its lower one.
  struct Group {
    Pair scales;
    /// What rounding took from the scales. Many weights may share a scale of 8-bit codes, and so would its error.
    Pair remainders;
    Pair zeros;

    __device__ __forceinline__ void set_scales(float2 values, const Factors& factors) {
      const float2 wide{values.x * factors.of_scales.x, values.y * factors.of_scales.y};
      scales = narrow(wide);
      if constexpr (kKeepsRemainders) {
        const float2 kept = widen_pair<kType>(bit_cast<uint32_t>(scales));
        remainders = narrow({wide.x - kept.x, wide.y - kept.y});
      }
    }

    /// Those of another lane of the same rows.
    __device__ __forceinline__ void take_scales(const Group& own, int lane_in_quad) {
      scales = __shfl_sync(~0U, own.scales, lane_in_quad, 4);
      if constexpr (kKeepsRemainders) remainders = __shfl_sync(~0U, own.remainders, lane_in_quad, 4);
    }

    /// From the two low bytes.
    __device__ __forceinline__ void set_zeros(uint32_t bytes) {
      if constexpr (!kIsHalf) {
        zeros = __hmul2_rn(bit_cast<Pair>(permute(bytes, 0x4140)), -power_of_two(kSubnormalExponent));
      } else if constexpr (kCoding == Coding::kUInt4) {
        zeros = bit_cast<Pair>((bytes * 0x1001 & 0x00f0000f) | (integer_base(0) & 0xffff) | integer_base(4) << 16);
      } else {
        zeros = bit_cast<Pair>(permute(bytes, 0x4140) | integer_base(0));
      }
    }
  };

  /// The operand's four registers, as mma.sync and wgmma number them. Without `kScales` they are exact, and lack both
  /// the scale and `kFactor`.
  template <bool kScales = true>
  static __device__ __forceinline__ uint4 decode(const uint32_t* words, const Group& group) {
    uint32_t registers[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto own = [&](Pair both) { return pair % 2 == 0 ? low_twice(both) : high_twice(both); };
      const int bit = pair * bits_of(kCoding);
      const Pair values = value_of(words[bit / 16], bit % 16, own(group.zeros));
      registers[pair] = bit_cast<uint32_t>(
          !kScales           ? values
          : kKeepsRemainders ? __hfma2(values, own(group.scales), __hmul2_rn(values, own(group.remainders)))
                             : __hmul2_rn(values, own(group.scales)));
    }
    return bit_cast<uint4>(registers);
  }

 private:
  static constexpr bool kKeepsRemainders = bits_of(kCoding) == 8 && !kIsHalf;
  // An integer in the low byte of a bfloat16 is that many times 2^-133. This brings it to that many over `kFactor`.
  static constexpr int kSubnormalExponent = kCoding == Coding::kUInt4 ? 127 : 125;

  // Two float16 in which `bit` has the value 1 / kFactor.
  static __device__ __forceinline__ constexpr uint32_t integer_base(int bit) {
    return 0x10001U * (kCoding == Coding::kUInt4 && bit == 0 ? 0x5800 : 0x4800);
  }

  static __device__ __forceinline__ Pair narrow(float2 pair) {
    return bit_cast<Pair>(narrow_pair<kType>(pair.x, pair.y));
  }
  static __device__ __forceinline__ Pair low_twice(Pair pair) { return {pair.x, pair.x}; }
  static __device__ __forceinline__ Pair high_twice(Pair pair) { return {pair.y, pair.y}; }

  // `bits & mask | others` in one instruction. With two constants the compiler would take two.
  static __device__ __forceinline__ Pair merge(uint32_t bits, uint32_t mask, uint32_t others) {
    uint32_t merged;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(merged) : "r"(bits), "r"(mask), "r"(others));
    return bit_cast<Pair>(merged);
  }

  static __device__ __forceinline__ Pair power_of_two(int exponent) {
    return bit_cast<Pair>(0x10001U * (kIsHalf ? (exponent + 15) << 10 : (exponent + 127) << 7));
  }

  // The two codes from `bit` on in each half of `word`, less their zero point, over `kFactor`.
  static __device__ __forceinline__ Pair value_of(uint32_t word, int bit, Pair zeros) {
    constexpr uint32_t kSigns = 0x80008000;
    // One shift serves both nibbles of a byte. The upper one is always the lower row's.
    const uint32_t low = word >> (bit & 8);
    const uint32_t mask = 0x10001U * ((1 << bits_of(kCoding)) - 1) << (bit & 4);
    const uint32_t high = word << (16 - bits_of(kCoding) - bit);
    if constexpr (middle_of(kCoding) != 0 && kIsHalf) {
      return __hsub2_rn(merge(low, mask, integer_base(bit & 4)), zeros);
    } else if constexpr (middle_of(kCoding) != 0) {
      const uint32_t codes = kCoding == Coding::kUInt8 && bit != 0 ? permute(word, 0x4341) : low & mask;
      return __hfma2(bit_cast<Pair>(codes), power_of_two(kSubnormalExponent - (bit & 4)), zeros);
    } else if constexpr (kCoding == Coding::kE2M1 && kIsHalf) {
      return __hmul2_rn(merge(high, kSigns, (high & 0x70007000) >> 3), power_of_two(12));
    } else if constexpr (kCoding == Coding::kE2M1) {
      // One product puts a copy of the code where its sign belongs, and one where its other bits do. The units that
      // multiply have time to spare, unlike those that shift.
      return bit_cast<Pair>((low & mask) * (0x1040U >> (bit & 4)) & 0x81c081c0);
    } else {
      const Pair tiny = merge(high, kSigns, (high & 0x7f007f00) >> (kIsHalf ? 1 : 4));
      return kIsHalf ? tiny : __hmul2_rn(tiny, power_of_two(112));
    }
  }
};

}  // namespace octad::cuda
