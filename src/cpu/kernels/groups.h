// Reads the weights of weight-only layers (formats/cpu_groups.h): their scales, and every coding but E4M3.
#pragma once

#include <cstdint>

#include "cpu/kernels/decoders.h"
#include "cpu/kernels/elements.h"
#include "formats/cpu_groups.h"

namespace octad::cpu::kernels {

template <class V>
OCTAD_INLINE typename V::Floats widen_e8m0(typename V::Bits codes) {
  // The first code is 2^-127. The last one, NaN, comes out as infinity, and the product with 0 changes only that.
  const auto powers = as_floats<V>(V::max(codes << 23, splat<V>(1U << 22)));
  return V::fma(powers, V::broadcast(0), powers);
}

/// Scales as the float16 of `stage_e4m3`, but in order and with their NaNs. The compiler vectorizes it.
OCTAD_INLINE void stage_e4m3_scales(const uint8_t* __restrict codes, int count, uint16_t* __restrict halves) {
  for (int i = 0; i < count; ++i) {
    const auto half = static_cast<uint16_t>(static_cast<int8_t>(codes[i]) * 128 & 0xbf80);
    halves[i] = (half & 0x3f80) == 0x3f80 ? 0xffff : half;
  }
}

/// `Kernels::widen_groups`.
template <class V>
void widen_groups(const uint8_t* packed_scales, const uint8_t* packed_zeros, DType dtype, int count, float* scales,
                  uint32_t* zeros) {
  const auto for_each_vector = [&](auto* to, const auto& load) {
    _Pragma("GCC unroll 4") for (int64_t group = 0; group < count; ++group) {
      OCTAD_UNROLL
      for (int row = 0; row < kPanelRows; row += V::kLanes) {
        store_as(to + group * kSumsStride + row, load(group * kPanelRows + row));
      }
    }
  };
  if (dtype == DType::kUInt8) {
    for_each_vector(scales, [&](int64_t i) { return widen_e8m0<V>(V::load_uint8(packed_scales + i)); });
  } else if (dtype == DType::kE4M3) {
    uint16_t halves[kFixedPointCols / kLeastGroupCols * kPanelRows];
    stage_e4m3_scales(packed_scales, count * kPanelRows, halves);
    keep_in_memory(halves);
    constexpr float kFactor = 1 << decoder_exponent(DType::kE4M3);
    for_each_vector(scales, [&](int64_t i) { return V::load_float16(halves + i) * kFactor; });
  } else {
    with_float_dtype(dtype, [&]<DType kDType>() {
      for_each_vector(scales, [&](int64_t i) { return load_elements<V, kDType>(packed_scales, i); });
    });
  }
  if (packed_zeros != nullptr) for_each_vector(zeros, [&](int64_t i) { return V::load_uint8(packed_zeros + i); });
}

/// Codes as levels, which are unsigned integers. A weight is its level less the zero point, times the scale.
template <class V, Coding kCoding>
class Levels {
 public:
  using Bits = typename V::Bits;
  static constexpr int kBits = bits_of(kCoding);
  static constexpr int kCols = cpu_groups::cols_per_word(kCoding);
  static constexpr int kDecoderExponent = kCoding == Coding::kE2M1 ? -1 : 0;

  /// Of vector number `vector` of a tile's rows, the words that start at column `k`.
  static OCTAD_INLINE Bits words(const Tile& tile, int64_t k, int vector) {
    return load_as<Bits>(address(tile, k, vector));
  }

  static OCTAD_INLINE const uint8_t* address(const Tile& tile, int64_t k, int vector) {
    const int row = vector * V::kLanes;
    return tile.codes[row / kPanelRows] + k * kColBytes + row % kPanelRows * sizeof(Word);
  }

  template <int kPanels, CacheLevel kLevel = CacheLevel::kL2>
  static OCTAD_INLINE void prefetch_line(const Tile& tile, int64_t k) {
    prefetch_codes<kPanels, kLevel>(tile, k * kColBytes);
  }

  static OCTAD_INLINE Bits one(Bits words, int col) {
    const Bits code = words >> cpu_groups::shift_of(kCoding, col) & ((1U << kBits) - 1);
    return kCoding == Coding::kE2M1 ? look_up(code) & 0xff : code;
  }

  /// Of 4-bit codes that have a byte each.
  static OCTAD_INLINE Bits of_bytes(Bits codes) { return kCoding == Coding::kE2M1 ? look_up(codes) : codes; }

  /// Columns `2 * index` and the next one, in 16 bits each.
  static OCTAD_INLINE Bits pair(Bits words, int index) {
    if constexpr (kCoding != Coding::kE2M1) return field<kBits>(words, index);
    return field<8>(look_up(words >> index % 2 * 4 & 0x0f0f0f0f), index / 2);
  }

  /// Column `col` of those words, less its zero point.
  static OCTAD_INLINE typename V::Floats value(Bits words, int col, const uint32_t* zeros) {
    return floats_of_ints<V>(reinterpret_cast<Ints<V>>(one(words, col) - load_as<Bits>(zeros)));
  }

 private:
  static constexpr int kColBytes = kPanelRows * kBits / 8;

  template <int kWidth>
  static OCTAD_INLINE Bits field(Bits words, int index) {
    const auto shifted = reinterpret_cast<Bits>(reinterpret_cast<typename V::Words>(words) >> index * kWidth);
    return (index + 1) * kWidth == 16 ? shifted : shifted & ((1U << kWidth) - 1) * 0x10001;
  }

  static OCTAD_INLINE Bits look_up(Bits codes) {
    static constexpr uint8_t kE2M1Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    static_assert(kE2M1Levels[0] == kE2M1Zero);
    return V::look_up(kE2M1Levels, codes);
  }
};

/// Those as floats, for a segment that lies in one group.
template <Coding kCoding>
struct LevelsAsFloats {
  template <class V, int kPanels>
  class Decoder {
   public:
    using Arithmetic = FloatArithmetic<V>;
    using L = Levels<V, kCoding>;
    static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
    struct Scratch {};

    OCTAD_INLINE Decoder(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

    OCTAD_INLINE void advance(int64_t k) const { L::template prefetch_line<kPanels>(tile_, k); }

    [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t k, int step, int vector) const {
      // A line of 4-bit codes lasts for two rounds.
      const int done = static_cast<int>(k & (L::kCols - kLineCols));
      const auto words = L::words(tile_, k - done, vector) >> done / 2 * L::kBits;
      return L::value(words, step, tile_.zeros + vector * V::kLanes);
    }

   private:
    const Tile& tile_;
  };
};

}  // namespace octad::cpu::kernels
