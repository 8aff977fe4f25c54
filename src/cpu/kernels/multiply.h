// The inner loop of the product: one block along K of `kTokens` tokens times the rows that `Decoder` supplies.
//
// Each output has a lane to itself. It takes the block's terms in order of K, one FMA each, and is then scaled and
// added to its running sum by one more. No tile shape or decoder changes that order, so none changes a bit.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/kernels/decoders.h"

namespace octad::cpu::kernels {

/// Adds one column's outer product. The shorter side waits in registers while the longer one passes through.
template <class V, class Decoder, int kTokens>
OCTAD_INLINE void add_column(const Tile& tile, const Decoder& decoder, int64_t k, int step,
                             typename V::Floats (&sums)[kTokens][Decoder::kVectors]) {
  constexpr int kVectors = Decoder::kVectors;
  const float* column = tile.activations + k + step;
  if constexpr (kTokens < kVectors) {
    typename V::Floats activations[kTokens];
    OCTAD_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) activations[t] = V::broadcast(column[t * kBlockSize]);
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto weights = decoder.load(k, step, v);
      OCTAD_UNROLL
      for (int t = 0; t < kTokens; ++t) V::accumulate(sums[t][v], activations[t], weights);
    }
  } else {
    typename V::Floats weights[kVectors];
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = decoder.load(k, step, v);
    OCTAD_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) {
      const auto activation = V::broadcast(column[t * kBlockSize]);
      OCTAD_UNROLL
      for (int v = 0; v < kVectors; ++v) V::accumulate(sums[t][v], activation, weights[v]);
    }
  }
}

template <class V, class Decoder, int kTokens>
void multiply(const Tile& shared_tile) {
  const Tile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
  typename Decoder::Scratch scratch;
  Decoder decoder(tile, scratch);
  typename V::Floats sums[kTokens][Decoder::kVectors] = {};
  for (int64_t k = 0; k < tile.depth; k += kSteps) {
    decoder.advance(k);
    OCTAD_UNROLL
    for (int step = 0; step < kSteps; ++step) add_column<V, Decoder, kTokens>(tile, decoder, k, step, sums);
  }
  OCTAD_UNROLL
  for (int64_t v = 0; v < Decoder::kVectors; ++v) {
    const auto scales = V::load(tile.scales + v * V::kLanes);
    OCTAD_UNROLL
    for (int64_t t = 0; t < kTokens; ++t) {
      float* running = tile.sums + t * kSumsStride + v * V::kLanes;
      V::store(running, V::fma(sums[t][v], scales, V::load(running)));
    }
  }
}

}  // namespace octad::cpu::kernels
