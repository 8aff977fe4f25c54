// The product on matrix registers, for many tokens: one segment of two panels is decoded into L1, and all tokens pass
// over it, two registers of them at a time.
//
// `M` has eight registers of `kMatrixSide` rows by as many words. A row of activations is a token, and a row of weights
// holds one word for each row of a panel, which is the order that panels have.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/groups.h"

namespace octad::cpu::kernels {

constexpr int kMatrixPanels = 2;
constexpr int kMatrixCols = kMatrixPanels * kPanelRows;
static_assert(kMatrixPanels == kMaxDecodedPanels && kMatrixSide == kPanelRows);

/// Weights as pairs of bfloat16, which holds the value of every 8-bit code.
template <class Decoder>
struct BFloat16Words {
  using V = typename Decoder::Arithmetic::Vector;
  using Source = Decoder;
  using Lanes = typename V::Floats;
  static constexpr DType kOperand = DType::kBFloat16;
  static constexpr int kWordCols = 2;

  static OCTAD_INLINE typename V::Bits load(const Source& source, int64_t k, int step, int panel) {
    return as_bits<V>(source.load(k, 2 * step, panel)) >> 16 | as_bits<V>(source.load(k, 2 * step + 1, panel));
  }

  static OCTAD_INLINE void end_segment(const Tile& tile, const Lanes (&sums)[1][kMatrixPanels]) {
    const float scale = tile.token_scales->scale;
    OCTAD_UNROLL
    for (int panel = 0; panel < kMatrixPanels; ++panel) add_scaled<V>(tile, 0, panel, sums[0][panel] * scale);
  }
};

/// int8 codes as they lie.
template <class Vector>
struct Int8Words : IntegerSums<Vector> {
  using V = Vector;
  using Source = Int8Lines<V, kMatrixPanels>;
  static constexpr DType kOperand = DType::kInt8;

  static OCTAD_INLINE typename V::Bits load(const Source& source, int64_t k, int /*step*/, int panel) {
    return source.codes(k, panel);
  }
};

/// Fills whole registers' worth of `Tile::decoded`, and returns its number of rows.
template <class Words>
OCTAD_INLINE int decode_words(const Tile& tile) {
  static_assert(Words::V::kLanes == kPanelRows);
  typename Words::Source::Scratch scratch;
  typename Words::Source source(tile, scratch);
  Word* to = tile.decoded;
  for (int64_t k = 0; k < tile.depth; k += kLineCols) {
    source.advance(k);
    OCTAD_UNROLL
    for (int i = 0; i < kLineCols / Words::kWordCols * kMatrixPanels; ++i, to += kPanelRows) {
      store_as(to, Words::load(source, k, i / kMatrixPanels, i % kMatrixPanels));
    }
  }
  const int words = tile.depth / Words::kWordCols;
  const int padded = round_up(words, kMatrixSide);
  memset(to, 0, (padded - words) * kMatrixCols * sizeof(Word));
  return padded;
}

/// Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
template <class M, DType kOperand, bool kHasSecondRow>
OCTAD_INLINE void multiply_registers(const Word* activations, const Word* weights, int words, void* to) {
  auto* sums = static_cast<Word*>(to);
  constexpr int64_t kTokenBytes = kChunkWords * sizeof(Word);
  constexpr int64_t kRowBytes = kMatrixCols * sizeof(Word);
  M::template zero<0>();
  M::template zero<1>();
  M::template zero<2>();
  M::template zero<3>();
  for (int word = 0; word < words; word += kMatrixSide) {
    M::template load<4>(activations + word, kTokenBytes);
    M::template load<6>(weights + word * kMatrixCols, kRowBytes);
    M::template multiply<kOperand, 0, 4, 6>();
    M::template load<7>(weights + word * kMatrixCols + kPanelRows, kRowBytes);
    M::template multiply<kOperand, 1, 4, 7>();
    if constexpr (kHasSecondRow) {
      M::template load<5>(activations + kMatrixSide * kChunkWords + word, kTokenBytes);
      M::template multiply<kOperand, 2, 5, 6>();
      M::template multiply<kOperand, 3, 5, 7>();
    }
  }
  M::template store<0>(sums, kRowBytes);
  M::template store<1>(sums + kPanelRows, kRowBytes);
  if constexpr (kHasSecondRow) {
    M::template store<2>(sums + kMatrixSide * kMatrixCols, kRowBytes);
    M::template store<3>(sums + kMatrixSide * kMatrixCols + kPanelRows, kRowBytes);
  }
}

/// Rows of a register beyond the last token hold whatever follows it. Their sums are not used.
template <class M, class Words>
void multiply_matrices(const Tile& shared_tile, int tokens) {
  Tile tile = shared_tile;
  const int words = decode_words<Words>(tile);
  for (; tokens > 0; tokens -= 2 * kMatrixSide, tile.activations += 2 * kMatrixSide * kChunkWords) {
    typename Words::Lanes sums[2 * kMatrixSide][1][kMatrixPanels];
    if (tokens > kMatrixSide) {
      multiply_registers<M, Words::kOperand, true>(tile.activations, tile.decoded, words, sums);
    } else {
      multiply_registers<M, Words::kOperand, false>(tile.activations, tile.decoded, words, sums);
    }
    for (int t = 0; t < tokens && t < 2 * kMatrixSide; ++t) {
      Words::end_segment(tile, sums[t]);
      tile.sums += kSumsStride;
      tile.carried += kSumsStride;
      if (tile.token_scales != nullptr) ++tile.token_scales;
    }
  }
}

template <class M, class Words>
consteval Multiplier make_matrix_multiplier(int exponent) {
  Multiplier table{};
  table.name = Words::kOperand == DType::kInt8 ? "int8 tiles" : "bfloat16 tiles";
  table.terms_per_cycle = kMatrixSide * kMatrixSide * Words::kWordCols;
  table.operand = Words::kOperand;
  table.decoder_exponent = exponent;
  table.blocked_tokens = 2 * kMatrixSide;
  table.matrix = multiply_matrices<M, Words>;
  table.claim = M::claim;
  table.release = M::release;
  return table;
}

template <class M, class V>
constexpr Multiplier kMatrixIntegers = make_matrix_multiplier<M, Int8Words<V>>(0);

template <class M, class V, Coding kCoding>
consteval Multiplier make_level_matrix_multiplier() {
  using Decoder = typename LevelsAsFloats<kCoding>::template Decoder<V, kMatrixPanels>;
  return make_matrix_multiplier<M, BFloat16Words<Decoder>>(Levels<V, kCoding>::kDecoderExponent);
}

template <class M, class V>
constexpr LevelMultipliers kMatrixLevels = {make_level_matrix_multiplier<M, V, Coding::kUInt4>(),
                                            make_level_matrix_multiplier<M, V, Coding::kUInt8>(),
                                            make_level_matrix_multiplier<M, V, Coding::kE2M1>()};

template <class M, class V>
consteval Multipliers make_matrix_multipliers() {
  using Fp8 = BFloat16Words<Fp8Decoder<V, kMatrixPanels>>;
  return {make_matrix_multiplier<M, Fp8>(decoder_exponent(DType::kE4M3)),
          make_matrix_multiplier<M, Fp8>(decoder_exponent(DType::kE4M3Fnuz)),
          make_matrix_multiplier<M, BFloat16Words<Int8Decoder<V, kMatrixPanels>>>(0),
          {},  // The tiles do not hold float16.
          make_matrix_multiplier<M, BFloat16Words<Halves<DType::kBFloat16>::Decoder<V, kMatrixPanels>>>(0),
          &kMatrixIntegers<M, V>,
          nullptr,
          &kMatrixLevels<M, V>,
          nullptr};
}

}  // namespace octad::cpu::kernels
