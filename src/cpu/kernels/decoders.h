// Where the product's inner loop gets its weights.
//
// The loop makes a decoder for each segment, and calls `advance(k)` for every `kLineCols` columns. Then `load` gives,
// for word number `step` of those columns, vector number `vector` of the tile's rows; both numbers are constants once
// the loop is unrolled. `Arithmetic` says what the words are.
#pragma once

#include <cstdint>

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/elements.h"

namespace octad::cpu::kernels {

/// Columns in one round of the inner loop: a cache line of each panel.
constexpr int kLineCols = cpu_panels::kColMultiple;
static_assert(kLineCols * kPanelRows == kCacheLineBytes);

/// `Multiplier::decoder_exponent` of the decoders that give floats.
consteval int decoder_exponent(DType dtype) { return dtype == DType::kE4M3 ? 8 : dtype == DType::kE4M3Fnuz ? 7 : 0; }

/// A cache line of codes as float16: the even ones, then the odd ones.
struct alignas(kCacheLineBytes) StagedLine {
  static constexpr int kOdd = kCacheLineBytes / 2;
  uint16_t halves[kCacheLineBytes];
};

/// With a zero bit put in above its exponent, a code is the top of a float16 of 2^-8 times its value. The processor
/// widens that exactly, and subnormals become normal floats, so no flush mode or microcode assist comes into it.
/// An e4m3fnuz code has half the value of the same E4M3 bits. A NaN of either type comes out as a number: the drivers
/// deal with those.
template <class V>
OCTAD_INLINE void stage_e4m3(const uint8_t* codes, StagedLine& line) {
  OCTAD_UNROLL
  for (int i = 0; i < kCacheLineBytes; i += 4 * V::kLanes) {
    V::e4m3_to_float16(codes + i, line.halves + i / 2, line.halves + StagedLine::kOdd + i / 2);
  }
  // Widening from memory needs no shuffle between the halves of a vector, and on Zen 3 those shuffles take about as
  // long as all the rest.
  keep_in_memory(line);
}

/// The line of each panel that is as far ahead of this byte as the tile says.
template <int kPanels, CacheLevel kLevel = CacheLevel::kL2>
OCTAD_INLINE void prefetch_codes(const Tile& tile, int64_t byte) {
  int64_t ahead = (byte >> tile.prefetch_shift) + tile.prefetch_offset_bytes;
  asm("" : "+r"(ahead));  // One index for all panels, where the compiler would work out an address for each.
  OCTAD_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) prefetch<kLevel>(tile.codes[panel], ahead);
}

/// FP8 codes in panel order. Each line is staged one round before it is used, so that no load waits for its store.
template <class V, int kPanels>
class Fp8Decoder {
 public:
  using Arithmetic = FloatArithmetic<V>;
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
  using Scratch = StagedLine[2][kPanels];

  OCTAD_INLINE Fp8Decoder(const Tile& tile, Scratch& scratch) : tile_(tile), now_(scratch[1]), next_(scratch[0]) {
    stage(0);
  }

  OCTAD_INLINE void advance(int64_t k) {
    prefetch_codes<kPanels>(tile_, k * kPanelRows);
    exchange(now_, next_);
    if (k + kLineCols < tile_.depth) stage(k + kLineCols);
  }

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t /*k*/, int step, int vector) const {
    const int row = vector * V::kLanes;
    const int index = step % 2 * StagedLine::kOdd + step / 2 * kPanelRows + row % kPanelRows;
    return V::load_float16(now_[row / kPanelRows].halves + index);
  }

 private:
  OCTAD_INLINE void stage(int64_t k) {
    OCTAD_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) stage_e4m3<V>(tile_.codes[panel] + k * kPanelRows, next_[panel]);
  }

  const Tile& tile_;
  StagedLine* now_;
  StagedLine* next_;
};

/// 16-bit floats in panel order, which for them is one column after another.
template <DType kDType>
struct Halves {
  template <class V, int kPanels>
  class Decoder {
   public:
    using Arithmetic = FloatArithmetic<V>;
    static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
    struct Scratch {};

    OCTAD_INLINE Decoder(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

    OCTAD_INLINE void advance(int64_t k) const {
      prefetch_codes<kPanels>(tile_, 2 * k * kPanelRows);
      prefetch_codes<kPanels>(tile_, 2 * k * kPanelRows + kCacheLineBytes);
    }

    [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t k, int step, int vector) const {
      const int row = vector * V::kLanes;
      return load_elements<V, kDType>(tile_.codes[row / kPanelRows], (k + step) * kPanelRows + row % kPanelRows);
    }

   private:
    const Tile& tile_;
  };
};

/// int8 codes in panel order, four in each lane.
template <class V, int kPanels>
class Int8Lines {
 public:
  static constexpr int kVectors = kPanels * kPanelRows / V::kLanes;
  struct Scratch {};

  OCTAD_INLINE Int8Lines(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

  OCTAD_INLINE void advance(int64_t k) const { prefetch_codes<kPanels>(tile_, k * kPanelRows); }

  [[nodiscard]] OCTAD_INLINE typename V::Bits codes(int64_t k, int vector) const {
    const int row = vector * V::kLanes;
    return load_as<typename V::Bits>(tile_.codes[row / kPanelRows] + k * kPanelRows + row % kPanelRows * kLineCols);
  }

 private:
  const Tile& tile_;
};

/// Those as floats.
template <class V, int kPanels>
struct Int8Decoder : Int8Lines<V, kPanels> {
  using Arithmetic = FloatArithmetic<V>;
  using Int8Lines<V, kPanels>::Int8Lines;

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int64_t k, int step, int vector) const {
    return floats_of_ints<V>(reinterpret_cast<Ints<V>>(this->codes(k, vector) << (24 - 8 * step)) >> 24);
  }
};

/// Those for integer products.
template <class Q, int kPanels>
struct QuadDecoder : Int8Lines<typename Q::Vector, kPanels> {
  using Arithmetic = IntegerArithmetic<Q>;
  using Int8Lines<typename Q::Vector, kPanels>::Int8Lines;

  [[nodiscard]] OCTAD_INLINE typename Arithmetic::Lanes load(int64_t k, int /*step*/, int vector) const {
    return Q::weights(this->codes(k, vector));
  }
};

template <class Arithmetic, int kVectors>
OCTAD_INLINE Word* decoded_address(const Tile& tile, int64_t k, int step, int vector) {
  constexpr int kLanes = Arithmetic::Vector::kLanes;
  return tile.decoded + k * (kVectors * kLanes / Arithmetic::kWordCols) + (step * kVectors + vector) * kLanes;
}

/// Another decoder, whose weights are also written to `Tile::decoded` for the tokens that follow.
template <class Decoder>
class Keeping : public Decoder {
 public:
  using Arithmetic = typename Decoder::Arithmetic;

  OCTAD_INLINE Keeping(const Tile& tile, typename Decoder::Scratch& scratch) : Decoder(tile, scratch), tile_(tile) {}

  [[nodiscard]] OCTAD_INLINE typename Arithmetic::Lanes load(int64_t k, int step, int vector) const {
    const auto weights = Decoder::load(k, step, vector);
    store_as(decoded_address<Arithmetic, Decoder::kVectors>(tile_, k, step, vector), weights);
    return weights;
  }

 private:
  const Tile& tile_;
};

/// The weights that `Keeping` wrote, whatever their codes were, for a loop with rounds of `kCols` columns.
template <class A, int kPanels, int kTokens, int kCols = kLineCols>
class Kept {
 public:
  using Arithmetic = A;
  static constexpr int kVectors = kPanels * kPanelRows / A::Vector::kLanes;
  struct Scratch {};

  OCTAD_INLINE Kept(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

  /// The weights are in L1; it is the next tile's activations, and the next codes, that come from further away.
  OCTAD_INLINE void advance(int64_t k) const {
    prefetch_codes<kPanels>(tile_, k * tile_.col_bytes);
    constexpr int kColBytes = kTokens * int{sizeof(Word)} / A::kWordCols;
    OCTAD_UNROLL
    for (int line = 0; line < kCols * kColBytes; line += kCacheLineBytes) {
      prefetch<CacheLevel::kL1>(tile_.activations + kTokens * kChunkWords, k * kColBytes + line);
    }
  }

  [[nodiscard]] OCTAD_INLINE typename A::Lanes load(int64_t k, int step, int vector) const {
    return load_as<typename A::Lanes>(decoded_address<A, kVectors>(tile_, k, step, vector));
  }

 private:
  const Tile& tile_;
};

}  // namespace octad::cpu::kernels
