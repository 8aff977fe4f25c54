// The inner loop of the product: one segment of `kTokens` tokens times the rows that `Decoder` supplies.
//
// Each output has a lane to itself, and takes the segment's words in order of K. No tile shape changes that order, so
// none changes a bit.
#pragma once

#include <cstdint>

#include "cpu/kernels/decoders.h"

namespace octad::cpu::kernels {

/// Adds the outer product of one word of each token and row. The shorter side waits in registers while the longer one
/// passes through.
template <class Decoder, int kTokens, class A = typename Decoder::Arithmetic>
OCTAD_INLINE void add_words(const Word* words, const Decoder& decoder, int64_t k, int step,
                            typename A::Lanes (&sums)[kTokens][Decoder::kVectors]) {
  constexpr int kVectors = Decoder::kVectors;
  if constexpr (kTokens < kVectors) {
    typename A::Lanes activations[kTokens];
    OCTAD_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) activations[t] = A::broadcast(words + t * kChunkWords);
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto weights = decoder.load(k, step, v);
      OCTAD_UNROLL
      for (int t = 0; t < kTokens; ++t) A::accumulate(sums[t][v], activations[t], weights);
    }
  } else {
    typename A::Lanes weights[kVectors];
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = decoder.load(k, step, v);
    OCTAD_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) {
      const auto activation = A::broadcast(words + t * kChunkWords);
      OCTAD_UNROLL
      for (int v = 0; v < kVectors; ++v) A::accumulate(sums[t][v], activation, weights[v]);
    }
  }
}

template <class Decoder, int kTokens>
void multiply(const Tile& shared_tile) {
  using A = typename Decoder::Arithmetic;
  const Tile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
  typename Decoder::Scratch scratch;
  Decoder decoder(tile, scratch);
  typename A::Lanes sums[kTokens][Decoder::kVectors] = {};
  const Word* words = tile.activations;
  int64_t k = 0;
  do {
    decoder.advance(k);
    OCTAD_UNROLL
    for (int step = 0; step < kLineCols / A::kWordCols; ++step) add_words(words++, decoder, k, step, sums);
    k += kLineCols;
  } while (k < tile.depth);
  A::end_segment(tile, sums);
}

/// `Multiplier::add_spills`. A spill has at most one code in each pair, which cannot saturate.
template <class Q>
void add_spills(const Tile& shared_tile, const Spills& shared_spills) {
  using Decoder = QuadDecoder<Q, kMaxTilePanels>;
  using A = typename Decoder::Arithmetic;
  const Tile tile = shared_tile;
  const Spills spills = shared_spills;
  typename Decoder::Scratch scratch;
  const Decoder decoder(tile, scratch);
  for (const Spill* spill = spills.begin; spill != spills.end; ++spill) {
    const auto activation = A::broadcast(&spill->codes);
    const int64_t k = spill->word * A::kWordCols;
    uint32_t* carried = tile.carried + (spill->token - spills.first_token) * kSumsStride;
    OCTAD_UNROLL
    for (int v = 0; v < Decoder::kVectors; ++v, carried += Q::Vector::kLanes) {
      if (v * Q::Vector::kLanes % kPanelRows == 0 && v * Q::Vector::kLanes / kPanelRows == spills.panels) break;
      auto sums = load_as<typename A::Lanes>(carried);
      A::accumulate(sums, activation, decoder.load(k, 0, v));
      store_as(carried, sums);
    }
  }
}

}  // namespace octad::cpu::kernels
