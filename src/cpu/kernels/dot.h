// The product of very few tokens with weights that are not packed, where putting those in panel order would take
// about as long as multiplying them.
//
// Here the lanes run along K: each takes every so many terms of a dot product, and they are added up at the end. That
// is another order than the one in multiply.h, and gives other bits.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/kernels/decoders.h"

namespace octad::cpu::kernels {

/// Decodes a cache line of each row at a time, one line before it is used, and watches for NaN codes.
template <class V>
class E4M3RowDecoder {
 public:
  struct Scratch {
    StagedLine lines[2][kDotRows];
    /// The end of each row, if that is not a whole line, padded with zeros.
    uint8_t ends[kDotRows][kCacheLineBytes];
  };

  OCTAD_INLINE E4M3RowDecoder(const DotTile& tile, Scratch& scratch)
      : tile_(tile), scratch_(scratch), now_(scratch.lines[1]), next_(scratch.lines[0]) {
    if (const int64_t rest = tile.cols % kCacheLineBytes; rest != 0) {
      memset(scratch.ends, 0, sizeof scratch.ends);
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) memcpy(scratch.ends[row], tile.codes[row] + tile.cols - rest, rest);
    }
    stage(0);
  }

  OCTAD_INLINE void advance(int64_t k) {
    exchange(now_, next_);
    stage(k + kCacheLineBytes);
  }

  /// The codes that match the activations from `k + offset` on.
  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int row, int offset) const {
    return V::load_float16(now_[row].halves + offset);
  }

  [[nodiscard]] OCTAD_INLINE bool saw_nan() const {
    const auto is_nan = largest_ == static_cast<uint8_t>(2 * kE4M3Nan);
    return V::reduce_max(reinterpret_cast<typename V::Bits>(is_nan)) != 0;
  }

 private:
  OCTAD_INLINE void stage(int64_t k) {
    if (k + kCacheLineBytes <= tile_.cols) [[likely]] {
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        prefetch<CacheLevel::kL2>(tile_.codes[row] + k, tile_.prefetch_offset_bytes);
        stage_line(tile_.codes[row] + k, row);
      }
    } else if (k < tile_.cols) {
      for (int row = 0; row < kDotRows; ++row) stage_line(scratch_.ends[row], row);
    }
  }

  OCTAD_INLINE void stage_line(const uint8_t* codes, int row) {
    typename V::Bytes bytes;
    OCTAD_UNROLL
    for (size_t i = 0; i < kCacheLineBytes; i += sizeof bytes) {
      memcpy(&bytes, codes + i, sizeof bytes);
      largest_ = V::max(largest_, bytes + bytes);  // Doubling drops the sign.
    }
    stage_e4m3<V>(codes, next_[row]);
  }

  const DotTile& tile_;
  Scratch& scratch_;
  StagedLine* now_;
  StagedLine* next_;
  typename V::Bytes largest_{};
};

template <class V, class Decoder, int kTokens>
OCTAD_INLINE void add_line(const float* activations, const Decoder& decoder,
                           typename V::Floats (&sums)[kTokens][kDotRows]) {
  OCTAD_UNROLL
  for (int offset = 0; offset < kCacheLineBytes; offset += V::kLanes) {
    OCTAD_UNROLL
    for (int row = 0; row < kDotRows; ++row) {
      const auto weights = decoder.load(row, offset);
      OCTAD_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        V::accumulate(sums[t][row], weights, V::load(activations + t * kBlockSize + offset));
      }
    }
  }
}

template <class V, class Decoder, int kTokens>
bool dot(const DotTile& shared_tile) {
  const DotTile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
  typename Decoder::Scratch scratch;
  Decoder decoder(tile, scratch);
  alignas(kCacheLineBytes) float running[kTokens][kDotRows][V::kLanes] = {};
  for (int64_t block = 0; block * kBlockSize < tile.cols; ++block) {
    typename V::Floats sums[kTokens][kDotRows] = {};
    for (int64_t k = 0; k < kBlockSize && block * kBlockSize + k < tile.cols; k += kCacheLineBytes) {
      decoder.advance(block * kBlockSize + k);
      add_line<V, Decoder, kTokens>(tile.activations + block * kTokens * kBlockSize + k, decoder, sums);
    }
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
    for (int row = 0; row < kDotRows; ++row) tile.sums[t * kSumsStride + row] = V::reduce_add(V::load(running[t][row]));
  }
  return decoder.saw_nan();
}

}  // namespace octad::cpu::kernels
