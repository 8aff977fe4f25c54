// From packed codes (formats/gpu_fragments.h) to the 16-bit tall operand of a matrix product, in registers.
//
// A code is shifted into the bits of a float, which gives its value exactly but for a power of two, `kFactor`. The
// scale makes up for that, and so has about the size of its group's largest weight. For float16, each row's scales are
// also multiplied by the power of two that brings the largest just below 2^15, and its sums are divided by it. E2M1
// in bfloat16 has so large a factor that rows with scales of 2 or more need the same.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/elements.cuh"
#include "formats/gpu_fragments.h"

namespace octad::cuda {

/// Bytes `2 * index` and the next, each extended by its sign to 16 bits.
__device__ __forceinline__ uint32_t spread_bytes(uint2 codes, int index) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(pair)
      : "r"(index < 2 ? codes.x : codes.y), "r"(index % 2 == 0 ? 0x9180 : 0xb3a2));
  return pair;
}

template <Coding kCoding, DType kType>
class Decoder {
  static constexpr bool kIsHalf = kType == DType::kFloat16;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

 public:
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
    if (!kIsHalf && kCoding == Coding::kE2M1) {
      const float2 excess{__uint_as_float(max(upper, 127U) << 23), __uint_as_float(max(lower, 127U) << 23)};
      const auto factor = [](float power) { return __uint_as_float((380U << 23) - __float_as_uint(power)); };
      return {{factor(excess.x), factor(excess.y)}, excess};
    }
    if (!kIsHalf) return {};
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

    template <bool kAreExact = false>
    __device__ __forceinline__ void set_scales(float2 values, const Factors& factors) {
      const float2 wide{values.x * factors.of_scales.x, values.y * factors.of_scales.y};
      scales = narrow(wide);
      if constexpr (kAreExact) {
        remainders = bit_cast<Pair>(0U);
      } else if constexpr (kKeepsRemainders) {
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
      if constexpr (kCoding == Coding::kUInt8 && !kIsHalf) {
        zeros = narrow({static_cast<float>(bytes & 0xff) / kFactor, static_cast<float>(bytes >> 8 & 0xff) / kFactor});
      } else {
        zeros = bit_cast<Pair>(__byte_perm(bytes, 0, 0x4140) | kIntegerBase);
      }
    }
  };

  /// The operand's four registers, as mma.sync and wgmma number them.
  static __device__ __forceinline__ uint4 decode(const uint32_t* words, const Group& group) {
    uint32_t registers[4];
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto own = [&](Pair both) { return pair % 2 == 0 ? low_twice(both) : high_twice(both); };
      const int bit = pair * bits_of(kCoding);
      const Pair values = value_of(words[bit / 16], bit % 16, own(group.zeros));
      registers[pair] = bit_cast<uint32_t>(
          kKeepsRemainders ? __hfma2(values, own(group.scales), __hmul2_rn(values, own(group.remainders)))
                           : __hmul2_rn(values, own(group.scales)));
    }
    return bit_cast<uint4>(registers);
  }

 private:
  static constexpr bool kKeepsRemainders = bits_of(kCoding) == 8 && !kIsHalf;
  static constexpr float kFactor = kCoding == Coding::kUInt4              ? 8
                                   : kCoding == Coding::kE2M1             ? (kIsHalf ? 4 : 0x1p126f)
                                   : kCoding == Coding::kUInt8 && kIsHalf ? 128
                                                                          : 256;
  // Two floats whose last place is 1 / kFactor.
  static constexpr uint32_t kIntegerBase =
      0x10001U * (kCoding == Coding::kUInt4 ? (kIsHalf ? 0x5800 : 0x4180) : (kIsHalf ? 0x4800 : 0x3f00));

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
    const uint32_t low = word >> bit;
    const uint32_t high = word << (16 - bits_of(kCoding) - bit);
    if constexpr (kCoding == Coding::kUInt4) {
      return __hsub2_rn(merge(low, 0x000f000f, kIntegerBase), zeros);
    } else if constexpr (kCoding == Coding::kUInt8 && kIsHalf) {
      return __hsub2_rn(merge(low, 0x00ff00ff, kIntegerBase), zeros);
    } else if constexpr (kCoding == Coding::kUInt8) {
      // bfloat16 has room for 7 bits. The eighth, as the lowest of the exponent, adds 128 places to the base.
      return __hadd2_rn(__hsub2_rn(merge(low, 0x007f007f, kIntegerBase), power_of_two(0)),
                        __hsub2_rn(merge(low, 0x00800080, kIntegerBase), zeros));
    } else if constexpr (kCoding == Coding::kE2M1 && kIsHalf) {
      return __hmul2_rn(merge(high, kSigns, (high & 0x70007000) >> 3), power_of_two(12));
    } else if constexpr (kCoding == Coding::kE2M1) {
      // One product puts a copy of the code where its sign belongs, and one where its other bits do. The units that
      // multiply have time to spare, unlike those that shift.
      const uint32_t code = (word >> (bit & 8)) & (0x000f000fU << (bit & 4));
      return bit_cast<Pair>(code * (0x1040U >> (bit & 4)) & 0x81c081c0);
    } else {
      const Pair tiny = merge(high, kSigns, (high & 0x7f007f00) >> (kIsHalf ? 1 : 4));
      return kIsHalf ? tiny : __hmul2_rn(tiny, power_of_two(112));
    }
  }
};

/// Sets `groups` to what a lane's rows, `row` and the eighth after it, have for all of K. Gives their factors.
template <Coding kCoding, DType kType, int kGroups>
__device__ __forceinline__ auto read_rows(typename Decoder<kCoding, kType>::Group (&groups)[kGroups],
                                          const uint8_t* packed, const gpu_fragments::Layout& layout, int row) {
  const auto* scales = reinterpret_cast<const float*>(packed + layout.row_scales()) + row;
  const uint8_t* bytes = packed + layout.row_zeros() + row;
  const uint8_t* exponents = packed + layout.row_exponents() + row;
  auto factors = Decoder<kCoding, kType>::factors_for(exponents[0], exponents[8]);
#pragma unroll
  for (auto& group : groups) {
    group.set_scales({1, 1}, factors);
    group.set_zeros(bytes[0] | bytes[8] << 8);
  }
  const auto factor = [&](int i) { return kCoding == Coding::kE4M3 && bytes[i] != 0 ? NAN : scales[i]; };
  factors.of_sums = {factors.of_sums.x * factor(0), factors.of_sums.y * factor(8)};
  return factors;
}

/// The scales of a lane's two rows from the bits that hold them: `low` alone, unless they are float32.
template <DType kScale>
__device__ __forceinline__ float2 scales_from_bits(uint32_t low, uint32_t high) {
  if constexpr (kScale == DType::kFloat32) {
    return {__uint_as_float(low), __uint_as_float(high)};
  } else if constexpr (kScale == DType::kUInt8) {
    // As `e8m0_to_float`, without its selections. The last byte gives infinity, which the product with 0 makes NaN.
    const auto widen = [](uint32_t exponent_bits) {
      const float power = __uint_as_float(max(exponent_bits, 1U << 22));
      return fmaf(power, 0, power);
    };
    return {widen((low & 0xff) << 23), widen((low & 0xff00) << 15)};
  } else if constexpr (kScale == DType::kE4M3) {
    return widen_pair<DType::kFloat16>(halves_from_codes(low));
  } else {
    return widen_pair<kScale>(low);
  }
}

/// Reads the groups of a unit in shared memory, each into as many of `groups` as it spans. Leaves alone what the unit
/// does not have. `Layout::groups` divides `kGroups`.
template <Coding kCoding, DType kType, int kGroups>
__device__ __forceinline__ void read_groups(typename Decoder<kCoding, kType>::Group (&groups)[kGroups],
                                            const uint8_t* unit, const gpu_fragments::Layout& layout, DType scale_dtype,
                                            const typename Decoder<kCoding, kType>::Factors& factors) {
  if (layout.groups == 0) return;
  const auto slot = [&](int group) {
    return gpu_fragments::Layout::slot(static_cast<int>(threadIdx.x % 32 / 4), group * layout.groups / kGroups,
                                       bits_of(kCoding) == 8 ? layout.group_slots : gpu_fragments::kUnitRows);
  };
  const auto read_scales = [&]<DType kScale, class Bits>() {
    const auto read = [&](auto& to, int group) {
      const Bits bits = *reinterpret_cast<const Bits*>(unit + gpu_fragments::code_bytes_per_unit(kCoding) +
                                                       slot(group) * (sizeof(Bits) / 2));
      to.template set_scales<kScale == DType::kUInt8>(
          scales_from_bits<kScale>(static_cast<uint32_t>(bits), static_cast<uint32_t>(uint64_t{bits} >> 32)), factors);
    };
    if constexpr (kGroups == 1) {
      read(groups[0], 0);
    } else {
      // The four lanes that share rows each convert a quarter of their scales.
      constexpr int kEach = kGroups / 4;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (i != 0 && layout.groups != kGroups) {
#pragma unroll
          for (int lane = 0; lane < 4; ++lane) groups[lane * kEach + i] = groups[lane * kEach];
          continue;
        }
        typename Decoder<kCoding, kType>::Group own;
        read(own, static_cast<int>(threadIdx.x % 4) * kEach + i);
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) groups[lane * kEach + i].take_scales(own, lane);
      }
    }
  };
  if (scale_dtype == DType::kFloat32) {
    read_scales.template operator()<DType::kFloat32, uint64_t>();
  } else if (scale_dtype == DType::kFloat16) {
    read_scales.template operator()<DType::kFloat16, uint32_t>();
  } else if (scale_dtype == DType::kBFloat16) {
    read_scales.template operator()<DType::kBFloat16, uint32_t>();
  } else if (kCoding == Coding::kE2M1 && scale_dtype == DType::kE4M3) {
    read_scales.template operator()<DType::kE4M3, uint16_t>();
  } else {
    read_scales.template operator()<DType::kUInt8, uint16_t>();
  }
  if (middle_of(kCoding) != 0 && layout.unit_bytes != layout.zeros_offset) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      groups[group].set_zeros(*reinterpret_cast<const uint16_t*>(unit + layout.zeros_offset + slot(group)));
    }
  }
}

}  // namespace octad::cuda
