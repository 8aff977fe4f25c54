// Where the dot kernels get their weights: from `kDotRows` rows that are not packed, a line of each at a time.
// That is as many columns as a cache line has bytes.
//
// A kernel calls `advance(k)` for each line in turn. Then `load(row, word)` gives the weights that match the line's
// activations from that word on.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/decoders.h"

namespace octad::cpu::kernels {

/// The end of each row, if that is not a whole line, padded with zeros.
template <DType kDType>
using RowEnds = uint8_t[kDotRows][kCacheLineBytes * kElementBytes<kDType>];

template <DType kDType>
OCTAD_INLINE void copy_row_ends(const DotTile& tile, RowEnds<kDType>& ends) {
  constexpr int64_t kBytes = kElementBytes<kDType>;
  if (const int64_t rest = tile.cols % kCacheLineBytes; rest != 0) {
    memset(ends, 0, sizeof ends);
    OCTAD_UNROLL
    for (int row = 0; row < kDotRows; ++row)
      memcpy(ends[row], tile.codes[row] + (tile.cols - rest) * kBytes, rest * kBytes);
  }
}

/// Decodes each line one round before it is used, and watches for NaN codes.
template <class V, DType kDType>
class Fp8RowDecoder {
 public:
  static constexpr LineOrder kOrder = LineOrder::kEvenThenOdd;

  struct Scratch {
    StagedLine lines[2][kDotRows];
    RowEnds<kDType> ends;
  };

  OCTAD_INLINE Fp8RowDecoder(const DotTile& tile, Scratch& scratch)
      : tile_(tile), scratch_(scratch), now_(scratch.lines[1]), next_(scratch.lines[0]) {
    copy_row_ends<kDType>(tile, scratch.ends);
    stage(0);
  }

  OCTAD_INLINE void advance(int64_t k) {
    exchange(now_, next_);
    stage(k + kCacheLineBytes);
  }

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int row, int word) const {
    return V::load_float16(now_[row].halves + word);
  }

  [[nodiscard]] OCTAD_INLINE bool saw_nan() const {
    return V::reduce_max(reinterpret_cast<typename V::Bits>(largest_ == kRankOfNan)) != 0;
  }

 private:
  static constexpr uint8_t kRankOfNan = 2 * kE4M3Nan + (kDType == DType::kE4M3 ? 0 : 1);

  // Bytes in which a NaN is above every number. Doubling drops the sign.
  static OCTAD_INLINE typename V::Bytes rank(typename V::Bytes codes) {
    if constexpr (kDType == DType::kE4M3) return codes + codes;
    return codes ^ static_cast<uint8_t>(~kFnuzNan);
  }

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
    OCTAD_UNROLL
    for (size_t i = 0; i < kCacheLineBytes; i += sizeof largest_) {
      largest_ = V::max(largest_, rank(load_as<typename V::Bytes>(codes + i)));
    }
    stage_e4m3<V>(codes, next_[row]);
  }

  const DotTile& tile_;
  Scratch& scratch_;
  StagedLine* now_;
  StagedLine* next_;
  typename V::Bytes largest_{};
};

/// int8 codes or 16-bit floats, as floats or as they lie.
template <class V, DType kDType>
class PlainRowDecoder {
 public:
  static constexpr LineOrder kOrder = LineOrder::kPlain;
  using Scratch = RowEnds<kDType>;

  OCTAD_INLINE PlainRowDecoder(const DotTile& tile, Scratch& ends) : tile_(tile), ends_(ends) {
    copy_row_ends<kDType>(tile, ends);
  }

  OCTAD_INLINE void advance(int64_t k) {
    if (k + kCacheLineBytes <= tile_.cols) [[likely]] {
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) {
        lines_[row] = tile_.codes[row] + k * kElementBytes<kDType>;
        OCTAD_UNROLL
        for (size_t i = 0; i < sizeof ends_[row]; i += kCacheLineBytes) {
          prefetch<CacheLevel::kL2>(lines_[row] + i, tile_.prefetch_offset_bytes);
        }
      }
    } else {
      OCTAD_UNROLL
      for (int row = 0; row < kDotRows; ++row) lines_[row] = ends_[row];
    }
  }

  [[nodiscard]] OCTAD_INLINE typename V::Floats load(int row, int word) const {
    return load_elements<V, kDType>(lines_[row], word);
  }

  [[nodiscard]] OCTAD_INLINE typename V::Bits load_codes(int row, int word) const {
    return load_as<typename V::Bits>(lines_[row] + word * sizeof(Word));
  }

  [[nodiscard]] static OCTAD_INLINE bool saw_nan() { return false; }

 private:
  const DotTile& tile_;
  const Scratch& ends_;
  const uint8_t* lines_[kDotRows] = {};
};

}  // namespace octad::cpu::kernels
