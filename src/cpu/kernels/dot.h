// The product of very few tokens with weights that are not packed, where putting those in panel order would take
// about as long as multiplying them.
//
// Here the lanes run along K: each takes every so many terms of a dot product, and they are added up at the end. That
// is another order than the one in multiply.h, and gives float sums other bits.
#pragma once

#include <cstdint>

#include "cpu/kernels/row_decoders.h"

namespace octad::cpu::kernels {

/// The activations of the first token.
template <int kTokens>
OCTAD_INLINE const Word* words_of(const DotTile& tile, const Segment& segment) {
  const int64_t in_chunk = segment.first_word & (kChunkWords - 1);
  return tile.activations + (segment.first_word - in_chunk) * kTokens + in_chunk;
}

template <class V, class Decoder, int kTokens>
OCTAD_INLINE void add_line(const Word* words, const Decoder& decoder, typename V::Floats (&sums)[kTokens][kDotRows]) {
  OCTAD_UNROLL
  for (int word = 0; word < kCacheLineBytes; word += V::kLanes) {
    OCTAD_UNROLL
    for (int row = 0; row < kDotRows; ++row) {
      const auto weights = decoder.load(row, word);
      OCTAD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        V::accumulate(sums[t][row], weights, load_as<typename V::Floats>(words + t * kChunkWords + word));
      }
    }
  }
}

template <class V, class Decoder, int kTokens>
bool float_dot(const DotTile& shared_tile) {
  const DotTile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
  typename Decoder::Scratch scratch;
  Decoder decoder(tile, scratch);
  alignas(kCacheLineBytes) float running[kTokens][kDotRows][V::kLanes] = {};
  for (const Segment* segment = tile.segments; segment != tile.segments + tile.segment_count; ++segment) {
    typename V::Floats sums[kTokens][kDotRows] = {};
    const Word* words = words_of<kTokens>(tile, *segment);
    for (int64_t k = segment->first, end = segment->end; k < end; k += kCacheLineBytes, words += kCacheLineBytes) {
      decoder.advance(k);
      add_line<V>(words, decoder, sums);
    }
    const int64_t block = segment->w_block;
    OCTAD_UNROLL
    for (int row = 0; row < kDotRows; ++row) {
      const auto scale = V::broadcast(tile.scales[row][block * tile.scale_stride]);
      OCTAD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        V::store(running[t][row], V::fma(sums[t][row], scale, V::load(running[t][row])));
      }
    }
    keep_in_memory(running);
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int row = 0; row < kDotRows; ++row)
      tile.sums[t * kSumsStride + row * tile.row_step] = V::reduce_add(V::load(running[t][row]));
  }
  return decoder.saw_nan();
}

template <class Q, int kTokens, class V = typename Q::Vector>
OCTAD_INLINE void add_integer_line(const Word* words, const PlainRowDecoder<V, DType::kInt8>& decoder,
                                   typename V::Bits (&sums)[kTokens][kDotRows]) {
  OCTAD_UNROLL
  for (int word = 0; word < kCacheLineBytes / int{sizeof(Word)}; word += V::kLanes) {
    OCTAD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const auto activations = Q::activations(load_as<typename V::Bits>(words + t * kChunkWords + word));
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        Q::accumulate(sums[t][row], activations, Q::weights(decoder.load_codes(row, word)));
      }
    }
  }
}

/// Ends each run as `IntegerSums` does, and so gives the same bits.
template <class Q, int kTokens>
bool integer_dot(const DotTile& shared_tile) {
  using V = typename Q::Vector;
  const DotTile tile = shared_tile;
  RowEnds<DType::kInt8> ends;
  PlainRowDecoder<V, DType::kInt8> decoder(tile, ends);
  float running[kTokens][kDotRows] = {};
  for (int64_t index = 0; index < tile.segment_count; ++index) {
    typename V::Bits sums[kTokens][kDotRows] = {};
    for (;; ++index) {
      const Segment& segment = tile.segments[index];
      const Word* words = words_of<kTokens>(tile, segment);
      for (int64_t k = segment.first; k < segment.end; k += kCacheLineBytes, words += kCacheLineBytes / sizeof(Word)) {
        decoder.advance(k);
        add_integer_line<Q>(words, decoder, sums);
      }
      if (segment.ends_run) break;
    }
    OCTAD_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const TokenScale token = tile.token_scales[index * kTokens + t];
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        const auto total = static_cast<float>(static_cast<int32_t>(Q::reduce_add(sums[t][row]) + token.offset));
        const float scale = tile.scales[row][tile.segments[index].w_block * tile.scale_stride];
        running[t][row] = __builtin_fmaf(total * token.scale, scale, running[t][row]);
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) {
    for (int row = 0; row < kDotRows; ++row) tile.sums[t * kSumsStride + row * tile.row_step] = running[t][row];
  }
  return false;
}

}  // namespace octad::cpu::kernels
