// Weight-only products in 16-bit integers, which x86 multiplies twice as fast as floats and decodes in a third of the
// instructions. Nothing is rounded: within a segment most activations are small multiples of one power of two, and the
// others are spilled to a list and multiplied as floats.
//
// `P` has an instruction set's `accumulate(sums, a, w)`, which adds the two products of each lane.
#pragma once

#include <cstdint>

#include "cpu/kernels/table.h"

namespace octad::cpu::kernels {

/// The bits of a limb, without its sign.
constexpr int kLimbBits = 15;
static_assert(int64_t{kFixedPointCols} * 255 << kLimbBits <= int64_t{1} << 31, "a segment's sum fits in int32");

/// Two signed bytes make no larger number.
constexpr int kLargestLimb = 127 * 256 + 127;

/// The power of two that the first limb counts.
template <class V>
OCTAD_INLINE int unit_exponent(const float* values, int count) {
  // An outlier is spilled, where making room for it would spill all the others.
  constexpr int kMostAboveMean = 4;
  // The unit of a second limb is still a normal float.
  constexpr int kLeastExponent = -90;
  typename V::Bits largest{};
  Ints<V> sum{};
  Ints<V> nonzeros{};
  for (int i = 0; i < count; i += V::kLanes) {
    const auto exponents = as_bits<V>(V::load(values + i)) >> 23 & 0xff;
    largest = V::max(largest, exponents);
    sum += reinterpret_cast<Ints<V>>(exponents);
    nonzeros -= exponents != 0;
  }
  const auto most = static_cast<int>(V::reduce_max(largest));
  const int mean =
      most == 0 ? 0
                : static_cast<int>(V::reduce_add(floats_of_ints<V>(sum)) / V::reduce_add(floats_of_ints<V>(nonzeros)));
  const int top = (most < mean + kMostAboveMean ? most : mean + kMostAboveMean) - 127;
  return (top < kLeastExponent ? kLeastExponent : top) + 1 - kLimbBits;
}

template <class V, int kLimbs>
OCTAD_INLINE void write_limbs(const Fixing fixing, uint16_t* is_spilled) {
  using Floats = typename V::Floats;
  constexpr float kBase = 1 << kLimbBits;
  const int exponent = unit_exponent<V>(fixing.values, fixing.count);
  const float unit = float_from_bits(static_cast<uint32_t>(127 + exponent) << 23);
  const float inverse = float_from_bits(static_cast<uint32_t>(127 - exponent) << 23);
  const auto whole = [](Floats a) { return floats_of_ints<V>(reinterpret_cast<Ints<V>>(V::truncate(a))); };
  for (int64_t i = 0, group = 0; i < fixing.count; ++group) {
    Floats sums[kLimbs] = {};
    for (const int64_t end = i + fixing.group_cols; i < end && i < fixing.count; i += V::kLanes) {
      const Floats values = V::load(fixing.values + i);
      const Floats scaled = values * inverse;
      auto fits = (scaled > -kBase) & (scaled <= kLargestLimb);
      Floats limbs[2] = {whole(scaled), {}};
      if constexpr (kLimbs == 2) {
        limbs[1] = whole((scaled - limbs[0]) * kBase);
        fits &= limbs[1] <= kLargestLimb;
      }
      const Floats kept = kLimbs == 2 ? limbs[0] + limbs[1] * (1 / kBase) : limbs[0];
      const auto is_exact = reinterpret_cast<typename V::Bits>(fits & (kept * unit == values));
      V::store_uint16(is_spilled + i, ~is_exact & 1);
      OCTAD_UNROLL
      for (int limb = 0; limb < kLimbs; ++limb) {
        const Floats digits = as_floats<V>(as_bits<V>(limbs[limb]) & is_exact);
        sums[limb] += digits;
        V::store_uint16(fixing.words[limb] + i / 2, V::truncate(digits) & 0xffff);
      }
    }
    OCTAD_UNROLL
    for (int limb = 0; limb < kLimbs; ++limb) {
      fixing.scales[limb][group * fixing.scale_stride] = {limb == 0 ? unit : unit / kBase,
                                                          -static_cast<int32_t>(V::reduce_add(sums[limb]))};
    }
  }
}

/// `Multiplier::fix`.
template <class V>
int fix(const Fixing& fixing) {
  uint16_t is_spilled[kFixedPointCols];
  if (fixing.limbs == 1) {
    write_limbs<V, 1>(fixing, is_spilled);
  } else {
    write_limbs<V, 2>(fixing, is_spilled);
  }
  int spills = 0;
  for (int first = 0; first < fixing.count; first += kPanelRows) {
    // Sixteen flags, with flag `4 * j + i` at bit `16 * i + j`.
    uint64_t flags = 0;
    OCTAD_UNROLL
    for (int j = 0; j < 4; ++j) flags |= load_as<uint64_t>(is_spilled + first + 4 * j) << j;
    for (; flags != 0; flags &= flags - 1) {
      const int bit = __builtin_ctzll(flags);
      const int col = first + bit % 16 * 4 + bit / 16;
      fixing.spills[spills++] = {float_bits(fixing.values[col]), fixing.token, static_cast<uint16_t>(col)};
    }
  }
  return spills;
}

/// Levels are multiplied as they are. A group's sums start at what its zero points take off, so they end exact.
template <class P>
struct PairArithmetic {
  using Vector = typename P::Vector;
  using Lanes = typename Vector::Bits;
  static constexpr int kWordCols = 2;

  static OCTAD_INLINE Lanes broadcast(const Word* word) { return splat<Vector>(*word); }
  static OCTAD_INLINE void accumulate(Lanes& sums, Lanes a, Lanes w) { P::accumulate(sums, a, w); }

  static OCTAD_INLINE Lanes start_group(const Tile& tile, int token, int64_t vector) {
    return load_as<Lanes>(tile.zeros + vector * Vector::kLanes) * splat<Vector>(tile.token_scales[token].offset);
  }

  static OCTAD_INLINE void end_group(const Tile& tile, int token, int vector, Lanes sums) {
    const float unit = tile.token_scales[token].scale;
    add_scaled<Vector>(tile, token, vector, floats_of_ints<Vector>(reinterpret_cast<Ints<Vector>>(sums)) * unit);
  }
};

/// Columns in one round of the inner loop, and its words.
constexpr int kRoundCols = cpu_groups::kColMultiple;
constexpr int kRoundWords = kRoundCols / 2;

template <class P, Coding kCoding, int kPanels>
class PairDecoder {
 public:
  using Arithmetic = PairArithmetic<P>;
  using L = Levels<typename P::Vector, kCoding>;
  static constexpr int kVectors = kPanels * kPanelRows / P::Vector::kLanes;
  struct Scratch {};

  OCTAD_INLINE PairDecoder(const Tile& tile, Scratch& /*scratch*/) : tile_(tile) {}

  OCTAD_INLINE void advance(int64_t k) const {
    OCTAD_UNROLL
    for (int col = 0; col < kRoundCols; col += L::kCols) L::template prefetch_line<kPanels>(tile_, k + col);
  }

  [[nodiscard]] OCTAD_INLINE typename Arithmetic::Lanes load(int64_t k, int step, int vector) const {
    constexpr int kPairs = L::kCols / 2;
    return L::pair(L::words(tile_, k + step / kPairs * L::kCols, vector), step % kPairs);
  }

 private:
  const Tile& tile_;
};

/// `multiply` for a segment of several groups.
template <class Decoder, int kTokens>
__attribute__((noinline)) void multiply_groups(const Tile& shared_tile) {
  using A = typename Decoder::Arithmetic;
  constexpr int kVectors = Decoder::kVectors;
  Tile tile = shared_tile;
  typename Decoder::Scratch scratch;
  const Decoder decoder(tile, scratch);
  const Word* words = tile.activations;
  int64_t k = 0;
  do {
    typename A::Lanes sums[kTokens][kVectors];
    OCTAD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = A::start_group(tile, i / kVectors, i % kVectors);
    }
    const int64_t end = k + tile.group_cols < tile.depth ? k + tile.group_cols : tile.depth;
    do {
      decoder.advance(k);
      if constexpr (kTokens == 1) {
        // A vector of codes is finished before the next is loaded, since all of them would not fit in registers.
        OCTAD_UNROLL
        for (int i = 0; i < kVectors * kRoundWords; ++i) {
          const int step = i % kRoundWords;
          A::accumulate(sums[0][i / kRoundWords], A::broadcast(words + step), decoder.load(k, step, i / kRoundWords));
        }
      } else {
        OCTAD_UNROLL
        for (int step = 0; step < kRoundWords; ++step) add_words(words + step, decoder, k, step, sums);
      }
      words += kRoundWords;
      k += kRoundCols;
    } while (k < end);
    OCTAD_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      A::end_group(tile, i / kVectors, i % kVectors, sums[i / kVectors][i % kVectors]);
    }
    tile.scales += kSumsStride;
    tile.zeros += kSumsStride;
    tile.token_scales += tile.token_scale_stride;
  } while (k < tile.depth);
}

/// Fills `Tile::decoded`. A pass of its own costs little, and spares a kernel for each coding and height.
template <class Decoder>
__attribute__((noinline)) void keep_pairs(const Tile& shared_tile) {
  const Tile tile = shared_tile;
  typename Decoder::Scratch scratch;
  const Decoder decoder(tile, scratch);
  for (int64_t k = 0; k < tile.depth; k += kRoundCols) {
    decoder.advance(k);
    typename Decoder::Arithmetic::Lanes pairs[kRoundWords];
    OCTAD_UNROLL
    for (int v = 0; v < Decoder::kVectors; ++v) {
      // All loads come before the stores, which might alias the codes.
      OCTAD_UNROLL
      for (int step = 0; step < kRoundWords; ++step) pairs[step] = decoder.load(k, step, v);
      OCTAD_UNROLL
      for (int step = 0; step < kRoundWords; ++step) {
        store_as(decoded_address<typename Decoder::Arithmetic, Decoder::kVectors>(tile, k, step, v), pairs[step]);
      }
    }
  }
}

template <class Decoder, auto kMultiplyKept>
void keep_and_multiply(const Tile& tile) {
  keep_pairs<Decoder>(tile);
  kMultiplyKept(tile);
}

/// `Multiplier::add_spills`, straight to the float sums.
template <class P, Coding kCoding>
void add_float_spills(const Tile& shared_tile, const Spills& shared_spills) {
  using V = typename P::Vector;
  using L = Levels<V, kCoding>;
  constexpr int kMostSpillLines = kFixedPointCols / L::kCols;
  const Tile tile = shared_tile;
  const Spills spills = shared_spills;
  const int group_shift = __builtin_ctz(tile.group_cols);
  for (const Spill* spill = spills.begin; spill != spills.end; ++spill) {
    // A spill takes about as long as memory does to give a line of each panel.
    prefetch_codes<kMaxTilePanels>(tile, (spill - spills.begin) % kMostSpillLines * kCacheLineBytes);
    const auto activation = V::broadcast(float_from_bits(spill->codes));
    const int col = spill->word;
    const int64_t group = int64_t{col >> group_shift} * kSumsStride;
    float* sums = tile.sums + int64_t{spill->token - spills.first_token} * kSumsStride;
    OCTAD_UNROLL
    for (int row = 0; row < kSumsStride; row += V::kLanes) {
      if (row % kPanelRows == 0 && row / kPanelRows == spills.panels) break;
      const auto words = L::words(tile, col & -L::kCols, row / V::kLanes);
      const auto terms = L::value(words, col & (L::kCols - 1), tile.zeros + group + row) * activation;
      V::store(sums + row, V::fma(terms, V::load(tile.scales + group + row), V::load(sums + row)));
    }
  }
}

template <class P, class Tiling, Coding kCoding>
consteval Multiplier make_pair_multiplier(const char* name, int terms_per_cycle) {
  constexpr int kPanels = Tiling::kBlockedPanels;
  constexpr int kStreamingTokens = std::size(Tiling::kStreamingPanels);
  Multiplier table{};
  table.name = name;
  table.terms_per_cycle = terms_per_cycle;
  table.operand = kFixedPoint;
  table.decoder_exponent = Levels<typename P::Vector, kCoding>::kDecoderExponent;
  table.fix = fix<typename P::Vector>;
  table.add_spills = add_float_spills<P, kCoding>;
  table.streaming_tokens = kStreamingTokens;
  table.blocked_tokens = Tiling::kBlockedTokens;
  for_each_height<kStreamingTokens>([&]<int kTokens>() {
    constexpr int kWidth = Tiling::kStreamingPanels[kTokens - 1];
    table.streaming[kTokens - 1] = {multiply_groups<PairDecoder<P, kCoding, kWidth>, kTokens>, kWidth};
  });
  for_each_height<Tiling::kBlockedTokens>([&]<int kTokens>() {
    constexpr auto kRest = &multiply_groups<Kept<PairArithmetic<P>, kPanels, kTokens, kRoundCols>, kTokens>;
    table.blocked_first[kTokens - 1] = {keep_and_multiply<PairDecoder<P, kCoding, kPanels>, kRest>, kPanels};
    table.blocked_rest[kTokens - 1] = {kRest, kPanels};
  });
  return table;
}

template <class P, class Tiling>
consteval LevelMultipliers make_pair_multipliers(const char* name, int terms_per_cycle) {
  return {make_pair_multiplier<P, Tiling, Coding::kUInt4>(name, terms_per_cycle),
          make_pair_multiplier<P, Tiling, Coding::kUInt8>(name, terms_per_cycle),
          make_pair_multiplier<P, Tiling, Coding::kE2M1>(name, terms_per_cycle)};
}

}  // namespace octad::cpu::kernels
